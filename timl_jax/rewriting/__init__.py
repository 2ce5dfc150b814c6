"""Other people's JAX functions, with their convolutions and poolings run by ours."""
