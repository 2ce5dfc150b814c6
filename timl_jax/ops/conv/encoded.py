"""Weights that are mapped into a method's domain once, for many forward passes."""

import dataclasses
import functools

import jax

from timl_jax._checks import Shape
from timl_jax.ops.conv.choose import FACTORED
from timl_jax.ops.conv.problem import Problem


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["problem", "method"])
@dataclasses.dataclass(frozen=True)
class Encoded:
    """A convolution's weights as the matrix products of `method` read them."""

    values: jax.Array
    problem: Problem
    method: str

    @property
    def shape(self) -> Shape:
        """The shape of the weights that these stand for."""
        return self.problem.shapes["w"]

    def correlate(self, x: jax.Array) -> jax.Array:
        """Correlate a batch of NHWC images with the weights."""
        return FACTORED[self.method](self.problem, len(x)).from_encoded(x, self.values)


@functools.partial(jax.jit, static_argnums=(1, 2))
def encode(w: jax.Array, problem: Problem, method: str) -> Encoded:
    """Map OIHW weights for one of the matrix-product methods, in float32."""
    return Encoded(FACTORED[method](problem, 1).encode_w.apply(w.astype("float32")), problem, method)
