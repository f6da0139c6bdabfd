"""Compiling and launching kernels, and the limits of devices and of autograd."""
