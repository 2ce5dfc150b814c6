"""The `Net`."""

import dataclasses
import fnmatch
import functools
import json
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, Real

from timl_jax import _checks
from timl_jax._checks import Shape
from timl_jax._display import Table, dimensions, listing
from timl_jax._errors import ArgumentError
from timl_jax.layers import Context, Layer, Linear, Softmax
from timl_jax.layers._activations import IN_PLACE
from timl_jax.layers._contract import Arrays
from timl_jax.net import graph, serialize
from timl_jax.net.run import run
from timl_jax.ops.conv.choose import METHODS, Method

MAX_PARAMETERS = 2**32


class Memory(NamedTuple):
    """The bytes of TIML's three allocator levels, weights and input included."""

    training: int
    testing: int
    testing_pooled: int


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
        if (count := _size(self.weight_shapes[0])) > MAX_PARAMETERS:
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
                found, wanted = (jax.tree.map(jnp.shape, tree.get(name, {})) for tree in (given, expected))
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
        options = _Options(train, axis_name, compute_dtype, self.matching(freeze) if freeze else frozenset())
        return _call(self, options, False, params, state, x, key, mask, dict(perturb or {}))

    def activations(
        self, params: Arrays, state: Arrays, x: ArrayLike, *, train: bool = False, key: PRNGKeyArray | None = None
    ) -> dict[str, Array]:
        """Give every layer's output by name, in the net's order."""
        outputs = _call(self, _Options(train, reorder=False), True, params, state, x, key, None, {})[0]
        return {layer.name: outputs[layer.name] for layer in self.layers}

    def memory(self, batch_size: int) -> Memory:
        """Compile a gradient, a test run that keeps every feature map, and one that does not, and give their bytes.

        As in Caffe, an activation overwrites the feature map that it reads.
        """
        x = jax.ShapeDtypeStruct((_checks.integer("batch_size", batch_size), *self.input_shape), jnp.float32)

        def loss(*arguments: Any) -> Any:
            outputs, _ = self.apply(*arguments, train=True, key=jax.random.key(0))
            return sum(jnp.square(output).sum() for output in jax.tree.leaves(outputs))

        def keeping(*arguments: Any) -> Any:
            outputs = _call(self, _Options(train=False), True, *arguments, None, None, {})[0]
            for name, readers in graph.readers(self.layers).items():
                if len(readers) == 1 and isinstance(readers[0], IN_PLACE):
                    outputs.pop(name, None)
            # Moving the batch back to the end cancels the transposes, and so the copies, at the net's edge.
            return [jnp.moveaxis(y, 0, -1) for y in outputs.values()]

        def measure(fn: Any) -> int:
            used: Any = jax.jit(fn, keep_unused=True).lower(*self.weight_shapes, x).compile().memory_analysis()
            return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

        return Memory(*map(measure, (jax.grad(loss), keeping, lambda *inputs: self.apply(*inputs)[0])))

    def summary(self) -> Table:
        """Tabulate each layer's output shape, parameters and multiply-adds an example."""
        params = self.weight_shapes[0]
        rows = [
            (
                layer.name,
                type(layer).__name__,
                ", ".join(layer.inputs),
                dimensions(self.shapes[layer.name]),
                _size(params.get(layer.name)),
                layer.multiply_adds(*self.input_shapes(layer)),
            )
            for layer in self.layers
        ]
        title = (
            f"input {dimensions(self.input_shape)}, {_size(params):,} parameters, "
            f"{sum(row[-1] for row in rows):,} multiply-adds"
        )
        return Table(title, ["layer", "type", "inputs", "output", "parameters", "multiply-adds"], rows)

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


class _Options(NamedTuple):
    train: bool
    axis_name: Hashable | None = None
    compute_dtype: DTypeLike | None = None
    frozen: frozenset[str] = frozenset()
    reorder: bool = True


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def check_images(shape: Shape, expected: Sequence[int], what: str) -> None:
    """Refuse a batch whose examples do not have the shape `expected`, with the cure."""
    if shape[1:] == tuple(expected):
        return
    cure = "read them at that size, or build the net with their input_shape"
    if len(shape) == 4 and (shape[3], *shape[1:3]) == tuple(expected):
        cure = "they look channels-last (NHWC), so transpose them with (0, 3, 1, 2)"
    elif (1, *shape[1:]) == tuple(expected):
        cure = "add their channel axis with images[:, None]"
    raise ArgumentError(f"{what} takes images of shape {tuple(expected)} (NCHW), got a batch {shape}; {cure}")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call(
    net: Net,
    options: _Options,
    every: bool,
    params: Arrays,
    state: Arrays,
    x: Any,
    key: Any,
    mask: Any,
    perturb: Arrays,
) -> tuple[Any, Arrays]:
    x = _checks.widened(x)
    single = x.shape == net.input_shape
    x = x[None] if single else x
    check_images(x.shape, net.input_shape, "the net")
    net.check_weights(params, state)
    if unknown := [name for name in perturb if name == graph.INPUT or name not in net.shapes]:
        raise ArgumentError(f"perturb names {listing(unknown)}, but the layers are {listing(list(net.shapes)[1:])}")
    if mask is not None and jnp.shape(mask) != x.shape[:1]:
        raise ArgumentError(f"mask must have shape {x.shape[:1]}, one flag an example; got {jnp.shape(mask)}")
    dtype = x.dtype if options.compute_dtype is None else jnp.dtype(options.compute_dtype)
    _checks.choice("compute_dtype", dtype.name, ("bfloat16", "float16", "float32", "float64"))
    context = Context(options.train, key, mask, options.axis_name, dtype, net.conv_method)
    reorder = options.reorder and not perturb
    outputs, state = run(
        net.layers, net.shapes, params, state, x.astype(dtype), context, options.frozen, perturb, reorder
    )
    outputs = {name: outputs[name].astype(x.dtype) for name in (outputs if every else net.heads)}
    outputs = {name: y[0] for name, y in outputs.items()} if single else outputs
    return outputs if every or len(net.heads) > 1 else outputs[net.heads[0]], state
