"""Convolution: the public functions, one file a method, and one that chooses."""
