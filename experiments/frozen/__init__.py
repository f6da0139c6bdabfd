"""The head on frozen features, against k-NN and linear models."""
