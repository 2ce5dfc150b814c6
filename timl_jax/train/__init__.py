"""Training: the step, the batches, the devices, checkpoints, and `fit`, which joins them."""

from timl_jax.train._defaults import measured
from timl_jax.train._fit import fit
from timl_jax.train._history import History
from timl_jax.train._sharding import Placement
from timl_jax.train._step import make_train_step

__all__ = ["History", "Placement", "fit", "make_train_step", "measured"]
