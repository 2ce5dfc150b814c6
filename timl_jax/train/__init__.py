"""Training: the step, the batches, the devices, checkpoints, and `fit`, which joins them."""
