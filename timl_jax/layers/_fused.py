"""The layer that a net's lowering puts in place of several. No saved net holds one."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from timl_jax._checks import Shape
from timl_jax.kernels import Pool
from timl_jax.layers._contract import Arrays, Context, Layer
from timl_jax.layers._normalizing import BatchNorm, Scale, normalize
from timl_jax.ops import finish


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fused(Layer, layout="NHWC"):
    """In one pass, in this order, any of: add `shift`, normalise or scale, add a second input, activate, pool."""

    shift: bool = False
    norm: BatchNorm | Scale | None = None
    residual: bool = False
    activation: str | None = None
    pool: Pool | None = None

    def shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], *self.pool.windows.out) if self.pool else shapes[0]

    def apply(self, params: Arrays, state: Arrays, context: Context, *inputs: Array) -> tuple[Array, Arrays]:
        x, residual = inputs[0], inputs[1] if self.residual else None
        steps: dict[str, Any] = {"residual": residual, "activation": self.activation, "pool": self.pool}
        if self.norm is None:
            offset = params["shift"].astype(x.dtype) if self.shift else None
            return finish(x, offset=offset, **steps, in_place=True), state
        if isinstance(self.norm, Scale):
            own = {name: each.astype(x.dtype) for name, each in params.items()}
            mean = -own["shift"] if self.shift else jnp.zeros_like(own["scale"])
            return finish(x, mean=mean, gain=own["scale"], offset=own.get("bias"), in_place=True, **steps), state
        shift = params["shift"] if self.shift else 0
        return normalize(self.norm, params, state, context, x, shift, **steps)
