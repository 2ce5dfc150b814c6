"""Other people's JAX functions, with their convolutions and poolings run by ours."""

from timl_jax.rewriting._accelerate import accelerate

__all__ = ["accelerate"]
