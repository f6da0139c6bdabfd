"""What is fitted to data: the training loss, prototypes, tuning and calibration."""
