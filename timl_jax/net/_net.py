"""The `Net`."""

import dataclasses
import fnmatch
import functools
import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, Real

from timl_jax._display import Table, dimensions, listing
from timl_jax._errors import ArgumentError
from timl_jax.layers import BatchNorm, Layer, Linear, Softmax
from timl_jax.layers.internal import Arrays
from timl_jax.net import _serialize, _sizes
from timl_jax.net._call import CallOptions, call_net
from timl_jax.net._graph import Graph
from timl_jax.net._sizes import count_values, measure_memory, summary_table

MAX_PARAMETERS = 2**32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Net(Graph):
    """An input shape and a graph of layers. It holds no weights, and is hashable and comparable.

    Attributes:
        input_shape: one example's shape, usually (channels, height, width).
        layers: the layers, each after those that it reads. One that no other reads is a head.
        conv_method: the `method` of every convolution.
        shapes: one example's output shape by layer name.

    >>> timl.Net((3, 32, 32), [L.Conv(8, 5), L.MaxPool(2), L.Relu(), L.Dense(10)]).shapes["maxpool1"]
    (8, 14, 14)
    """

    @functools.cached_property
    def logits(self) -> Net:
        """This net without the `Softmax` that a head may be. It takes the same weights."""
        return self.without_last(Softmax)

    def without_last(self, kind: type[Layer]) -> Net:
        """Give this net with the identity in place of each activation of this kind that a head ends in."""
        names = set(self.endings(kind).values())
        layers = [Linear(name=each.name, inputs=each.inputs) if each.name in names else each for each in self.layers]
        return dataclasses.replace(self, layers=layers) if names else self

    def with_input_shape(self, shape: Sequence[int]) -> Net:
        """Give the same layers on images of another (channels, height, width), or (height, width).

        It takes the same weights, unless a `Dense` layer reads a whole image or the channels differ.

        >>> timl.Net((3, 32, 32), [L.Conv(8, 5)]).with_input_shape((50, 70))
        Net(3x50x70 -> 8x46x66, 1 layers)
        """
        sides = isinstance(shape, Sequence) and len(shape) == 2 and len(self.input_shape) == 3
        return dataclasses.replace(self, input_shape=(self.input_shape[0], *shape) if sides else shape)

    def matching(self, patterns: str | Collection[str]) -> frozenset[str]:
        """Give the layer names that match some names or shell patterns, each of which must match."""
        names, found = [layer.name for layer in self.layers], set[str]()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
            if not matches:
                raise ArgumentError(f"no layer is named {pattern!r}; the layers are {listing(names)}")
            found.update(matches)
        return frozenset(found)

    def init(self, key: PRNGKeyArray, *, only: Collection[str] | None = None) -> tuple[Arrays, Arrays]:
        """Draw the parameters and the state: two dicts by layer name, of the layers that have any.

        `only` limits them to some names or patterns. A layer's draw does not depend on the others.
        """
        if (count := count_values(self.weight_shapes[0])) > MAX_PARAMETERS:
            raise ArgumentError(f"the net has {count:,} parameters, past the limit of {MAX_PARAMETERS:,}")
        return self._init(key, self.matching("*" if only is None else only))

    def apply(
        self,
        params: Arrays,
        state: Arrays,
        x: Real[ArrayLike, "..."],
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        mask: Bool[ArrayLike, "batch"] | None = None,
        axis_name: Hashable | None = None,
        compute_dtype: DTypeLike | None = None,
        freeze: str | Collection[str] = (),
        freeze_statistics: bool = False,
        perturb: Mapping[str, ArrayLike] | None = None,
    ) -> tuple[Any, Arrays]:
        """Run the net. Returns its output, or a dict of them if it has several heads, and the new state.

        Args:
            x: a batch of the net's `input_shape`, or one example, already transformed.
            train: whether to use and update batch statistics, and to drop out.
            key: needed to train a net that draws random numbers.
            mask: which examples are real. The others stay out of the statistics.
            axis_name: an axis of `shard_map` or `vmap` that the statistics span.
            compute_dtype: a narrower dtype for the activations. The output is float32 all the same.
            freeze: names or patterns of layers that run as at test, and whose parameters get no gradient.
            freeze_statistics: whether each `BatchNorm` runs as at test, while its parameters keep their gradients.
            perturb: arrays to add to layers' outputs. The gradient in one is the gradient in that output.
        """
        norms = frozenset(each.name for each in self.layers if freeze_statistics and isinstance(each, BatchNorm))
        options = CallOptions(train, axis_name, compute_dtype, self.matching(freeze) if freeze else frozenset(), norms)
        return call_net(self, options, None, params, state, x, key, mask, dict(perturb or {}))

    def activations(
        self,
        params: Arrays,
        state: Arrays,
        x: ArrayLike,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        only: str | Collection[str] | None = None,
    ) -> dict[str, Array]:
        """Give every layer's output by name, in the net's order. `only` limits them to some names or patterns."""
        wanted = self.matching("*" if only is None else only)
        names = tuple(layer.name for layer in self.layers if layer.name in wanted)
        outputs = call_net(self, CallOptions(train), names, params, state, x, key, None, {})[0]
        return {name: outputs[name] for name in names}

    def memory(self, batch_size: int) -> _sizes.Memory:
        """Compile a gradient, a test run that keeps every feature map, and one that does not, and give their bytes.

        As in Caffe, an activation, a batch normalisation or a dropout overwrites the feature map that it reads.
        """
        return measure_memory(self, batch_size)

    def summary(self) -> Table:
        """Tabulate each layer's output shape, parameters and multiply-adds an example."""
        return summary_table(self)

    def to_json(self) -> str:
        """Write the net as JSON, one layer a line."""
        layers = ",\n  ".join(json.dumps(_serialize.layer_to_dict(layer)) for layer in self.layers)
        opening = json.dumps({"input_shape": self.input_shape, "conv_method": self.conv_method})[:-1]
        return f'{opening}, "layers": [\n  {layers}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> Net:
        """Read what `to_json` writes. Options left out take their defaults."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"this is not a net's JSON: {error}") from None
        return cls(**_serialize.net_arguments(fields))

    def __repr__(self) -> str:
        outputs = ", ".join(dimensions(self.shapes[head]) for head in self.heads)
        return f"Net({dimensions(self.input_shape)} -> {outputs}, {len(self.layers)} layers)"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
