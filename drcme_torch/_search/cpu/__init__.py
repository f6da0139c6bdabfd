"""The compiled search for the named distances on a CPU."""
