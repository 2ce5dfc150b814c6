"""The `Net`."""

import dataclasses
import fnmatch
import functools
import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, Real

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._display import Table, dimensions, listing
from timl_jax._errors import ArgumentError
from timl_jax.layers import Layer, Linear, Softmax
from timl_jax.layers._contract import Arrays
from timl_jax.net import graph, serialize, sizes
from timl_jax.net.call import Options, call
from timl_jax.ops.conv.choose import METHODS, Method
from timl_jax.ops.conv.encoded import Encoded

MAX_PARAMETERS = 2**32


@dataclasses.dataclass(frozen=True, repr=False)
class Net:
    """An input shape and a graph of layers. It holds no weights, and is hashable and comparable.

    Attributes:
        input_shape: one example's shape, usually (channels, height, width).
        layers: the layers, each after those that it reads. One that no other reads is a head.
        conv_method: the `method` of every convolution.
        shapes: one example's output shape by layer name.

    >>> from timl_jax import layers as L
    >>> Net((3, 32, 32), [L.Conv(8, 5), L.MaxPool(2), L.Relu(), L.Dense(10)]).shapes["maxpool1"]
    (8, 14, 14)
    """

    input_shape: Sequence[int]
    layers: Sequence[Layer]
    conv_method: Method = dataclasses.field(default="auto", kw_only=True)
    shapes: Mapping[str, Shape] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        _checks.choice("conv_method", self.conv_method, METHODS)
        if not isinstance(self.input_shape, Sequence) or not self.input_shape:
            raise ArgumentError(f"input_shape must be like (channels, height, width), got {self.input_shape!r}")
        shape = tuple(_checks.integer("input_shape", size) for size in self.input_shape)
        layers = graph.wire(list(self.layers))
        vars(self).update(input_shape=shape, layers=layers, shapes=graph.infer_shapes(shape, layers))

    def __hash__(self) -> int:
        return hash(tuple(self.shapes.values()))  # far quicker than the layers, and `jit` asks on every call

    @functools.cached_property
    def heads(self) -> tuple[str, ...]:
        """The names of the layers that no other reads."""
        return tuple(name for name, readers in graph.readers(self.layers).items() if not readers)

    @property
    def output_shape(self) -> Shape:
        """One example's shape at the last head."""
        return self.shapes[self.heads[-1]]

    @functools.cached_property
    def logits(self) -> "Net":
        """This net without the `Softmax` that a head may be. It takes the same weights."""
        layers = [
            Linear(name=layer.name, inputs=layer.inputs)
            if isinstance(layer, Softmax) and layer.name in self.heads
            else layer
            for layer in self.layers
        ]
        return self if tuple(layers) == self.layers else dataclasses.replace(self, layers=layers)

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
        if (count := sizes.count(self.weight_shapes[0])) > MAX_PARAMETERS:
            raise ArgumentError(f"the net has {count:,} parameters, past the limit of {MAX_PARAMETERS:,}")
        return self._init(key, self.matching("*" if only is None else only))

    def _init(self, key: PRNGKeyArray, names: Collection[str]) -> tuple[Arrays, Arrays]:
        params, state = {}, {}
        for place, layer in enumerate(self.layers):
            if layer.name in names:
                with graph.blaming(layer):
                    drawn = layer.init(jax.random.fold_in(key, place), *self.input_shapes(layer))
                params[layer.name], state[layer.name] = drawn
        return {name: each for name, each in params.items() if each}, {n: each for n, each in state.items() if each}

    @functools.cached_property
    def weight_shapes(self) -> tuple[Arrays, Arrays]:
        """The result of `init` as `jax.ShapeDtypeStruct`s."""
        return jax.eval_shape(lambda: self._init(jax.random.key(0), self.shapes))

    def input_shapes(self, layer: Layer) -> list[Shape]:
        """Give the shapes that one of the net's layers reads."""
        return [self.shapes[source] for source in layer.inputs]

    def check_weights(self, params: Arrays, state: Arrays) -> None:
        """Refuse weights that are missing, spare or wrongly shaped, by their layer's name."""
        for kind, given, expected in zip(("params", "state"), (params, state), self.weight_shapes, strict=True):
            for name in [*expected, *given]:
                found, wanted = (_shapes(tree.get(name, {})) for tree in (given, expected))
                if found != wanted:
                    raise ArgumentError(f"layer {name!r} needs {kind} {wanted or 'none'}, got {found or 'none'}")

    def apply(
        self,
        params: Arrays,
        state: Arrays,
        x: Real[ArrayLike, "*batch channels height width"],
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        mask: Bool[ArrayLike, "batch"] | None = None,
        axis_name: Hashable | None = None,
        compute_dtype: DTypeLike | None = None,
        freeze: str | Collection[str] = (),
        perturb: Mapping[str, ArrayLike] | None = None,
    ) -> tuple[Any, Arrays]:
        """Run the net. Returns its output, or a dict of them if it has several heads, and the new state.

        Args:
            x: a batch, or one example, already transformed.
            train: whether to use and update batch statistics, and to drop out.
            key: needed to train a net that draws random numbers.
            mask: which examples are real. The others stay out of the statistics.
            axis_name: an axis of `shard_map` or `vmap` that the statistics span.
            compute_dtype: a narrower dtype for the activations. The output is float32 all the same.
            freeze: names or patterns of layers that run as at test, and whose parameters get no gradient.
            perturb: arrays to add to layers' outputs. The gradient in one is the gradient in that output.
        """
        options = Options(train, axis_name, compute_dtype, self.matching(freeze) if freeze else frozenset())
        return call(self, options, False, params, state, x, key, mask, dict(perturb or {}))

    def activations(
        self, params: Arrays, state: Arrays, x: ArrayLike, *, train: bool = False, key: PRNGKeyArray | None = None
    ) -> dict[str, Array]:
        """Give every layer's output by name, in the net's order."""
        outputs = call(self, Options(train, reorder=False), True, params, state, x, key, None, {})[0]
        return {layer.name: outputs[layer.name] for layer in self.layers}

    def memory(self, batch_size: int) -> sizes.Memory:
        """Compile a gradient, a test run that keeps every feature map, and one that does not, and give their bytes.

        As in Caffe, an activation, a batch normalisation or a dropout overwrites the feature map that it reads.
        """
        return sizes.memory(self, batch_size)

    def summary(self) -> Table:
        """Tabulate each layer's output shape, parameters and multiply-adds an example."""
        return sizes.summary(self)

    def to_json(self) -> str:
        """Write the net as JSON, one layer a line."""
        layers = ",\n  ".join(json.dumps(serialize.layer_to_dict(layer)) for layer in self.layers)
        opening = json.dumps({"input_shape": self.input_shape, "conv_method": self.conv_method})[:-1]
        return f'{opening}, "layers": [\n  {layers}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> "Net":
        """Read what `to_json` writes. Options left out take their defaults."""
        try:
            fields = dict(json.loads(text))
            fields["layers"] = [serialize.layer_from_dict(entry) for entry in fields.get("layers", ())]
            return cls(**fields)
        except ArgumentError:
            raise
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"this is not a net's JSON: {error}") from None

    def __repr__(self) -> str:
        outputs = ", ".join(dimensions(self.shapes[head]) for head in self.heads)
        return f"Net({dimensions(self.input_shape)} -> {outputs}, {len(self.layers)} layers)"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _shapes(weights: Any) -> Any:
    return jax.tree.map(np.shape, weights, is_leaf=lambda each: isinstance(each, Encoded))
