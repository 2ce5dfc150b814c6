"""Convolution and its gradients as one blocked matrix product, whose blocks are transformed while in the cache."""
