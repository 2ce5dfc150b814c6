"""From raw pixels to a net's input, on the device."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Real

from timl_jax import _checks, _tasks
from timl_jax._checks import IntOrPair, Pair
from timl_jax._errors import ArgumentError
from timl_jax._tasks import TaskName
from timl_jax.data._framing import Framing, Interpolation
from timl_jax.data._pixel_range import PixelRange
from timl_jax.ops import hashable, is_whole, standardize


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Transform:
    """Resize, reorder the channels, compute `(pixel - mean) · scale`, crop and mirror, in that order.

    Attributes:
        mean: a number, one a channel, or a whole image, in the channel order after `bgr`.
        scale: a number or one a channel. If both are None, `fit` takes them from the training set.
        size: the (height, width) of raw images. A model reads files at this size.
        resize: whether arrays of another size are scaled to cover `size` and cut to it, or refused.
        crop_fraction: the share of its shorter side that an image keeps when it is scaled, as a file or an array.
        interpolation: "bilinear" or "bicubic", to scale exactly as torchvision does. By default it is as `data.load`
            scales, which is bilinear and quicker for large JPEGs.
        bgr: whether to reverse the channels, for nets that were trained on BGR.
        crop: "center", "random", or the (top, left) offsets.
        crop_size: the size to cut out. By default that of the image.
        padding: how far a crop may reach past each edge, where the image is reflected.
        mirror: "never", "always" or "random".
        pixel_max: the raw value of white: 1, 255 or 65535. A model scales image files to it.
        pixel_range: the lowest and the highest raw value in training, unless that was on 8-bit images. A model refuses
            input that plainly fits neither this nor `pixel_max`. Both leave the result, and so equality, unchanged.

    >>> timl.data.Transform(mean=10, scale=0.5, mirror="always")(np.array([[[0, 20]]], np.uint8))
    Array([[[ 5., -5.]]], dtype=float32)
    """

    mean: Any = None
    scale: Any = None
    size: IntOrPair | None = None
    resize: bool = False
    crop_fraction: float = 1.0
    interpolation: Interpolation | None = None
    bgr: bool = False
    crop: Literal["center", "random"] | Sequence[int] = "center"
    crop_size: IntOrPair | None = None
    padding: int = 0
    mirror: Literal["never", "always", "random"] = "never"
    pixel_max: int | None = dataclasses.field(default=None, compare=False)
    pixel_range: Sequence[float] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        _checks.choice("mirror", self.mirror, ("never", "always", "random"))
        _checks.choice("pixel_max", self.pixel_max, (None, 1, 255, 65535))
        Framing((1, 1), self.crop_fraction, self.interpolation)
        if isinstance(self.crop, str):
            _checks.choice("crop", self.crop, ("center", "random"))
        vars(self).update(
            mean=_constant("mean", self.mean, (0, 1, 3)),
            scale=_constant("scale", self.scale, (0, 1)),
            size=None if self.size is None else _checks.pair("size", self.size),
            crop=self.crop if isinstance(self.crop, str) else _checks.pair("crop", self.crop, 0),
            crop_size=None if self.crop_size is None else _checks.pair("crop_size", self.crop_size),
            crop_fraction=float(self.crop_fraction),
            padding=_checks.integer("padding", self.padding, 0),
            pixel_range=None if self.pixel_range is None else _bounds(self.pixel_range),
        )

    def __call__(
        self, images: Real[ArrayLike, "*batch channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch channels out_height out_width"]:
        """Transform NCHW images, or one image. Random choices need a key, and differ from image to image."""
        return _apply(self, None, images, None, key)[0]

    def with_targets(
        self, images: ArrayLike, targets: PyTree, *, key: PRNGKeyArray | None = None, task: TaskName | None = None
    ) -> tuple[Array, PyTree]:
        """Transform a batch. Masks, and other targets of the images' size, are cropped and mirrored alike."""
        return _apply(self, _tasks.named(task or "features"), images, targets, key)

    @property
    def framing(self) -> Framing:
        """How an image of another size is brought to `size`, which must be set."""
        return Framing(_checks.pair("size", self.size), self.crop_fraction, self.interpolation)

    @property
    def pixels(self) -> PixelRange:
        """What is known of the raw values."""
        return PixelRange(self.pixel_max, self.pixel_range)

    def for_depth_of(self, images: np.ndarray) -> Transform:
        """If this is for 8-bit images and these have 16, take their white to where 255 went, and lose no level."""
        if images.dtype != np.uint16 or self.pixel_max != 255:
            return self
        # Cameras put 10, 12 or 14 bits in a 16-bit file.
        white = 2 ** max(int(images.max()).bit_length(), 8) - 1
        mean = None if self.mean is None else self.mean * (white / 255)
        scale = (1 if self.scale is None else self.scale) * (255 / white)
        return dataclasses.replace(self, mean=mean, scale=scale, pixel_max=65535, pixel_range=(0, white))

    def for_testing(self) -> Transform:
        """Drop the random choices: crop at the centre, and mirror only if it is always."""
        if self.crop == "random":
            self = dataclasses.replace(self, crop="center")
        return dataclasses.replace(self, mirror="never") if self.mirror == "random" else self

    def offsets(self, size: Pair) -> tuple[Pair, Pair]:
        """Give the fixed crop's (top, left) on an image of `size`, and the room that a random one has."""
        out = _checks.pair("crop_size", self.crop_size or size)
        room = size[0] + 2 * self.padding - out[0], size[1] + 2 * self.padding - out[1]
        start = (room[0] // 2, room[1] // 2) if isinstance(self.crop, str) else self.crop
        if min(room) < 0 or start[0] > room[0] or start[1] > room[1] or self.padding >= min(size):
            raise ArgumentError(f"a {out} crop at {self.crop} does not fit {size} images padded by {self.padding}")
        return (start[0] - self.padding, start[1] - self.padding), room

    def to_dict(self) -> dict[str, Any]:
        """Give the fields as JSON values, which `Transform(**fields)` takes back."""
        return {field.name: hashable(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _key(self) -> tuple[Hashable, ...]:
        values = (getattr(self, field.name) for field in dataclasses.fields(self) if field.compare)
        return tuple((v.shape, v.tobytes()) if isinstance(v, np.ndarray) else v for v in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transform) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        def show(value: object) -> str:
            if isinstance(value, tuple) and value is self.pixel_range:
                return f"({value[0]:.4g}, {value[1]:.4g})"
            if not isinstance(value, np.ndarray):
                return repr(value)
            return "<image>" if value.ndim == 3 else np.array2string(value, precision=4, separator=", ")

        shown = {field.name: show(getattr(self, field.name)) for field in dataclasses.fields(self)}
        changed = [field.name for field in dataclasses.fields(self) if shown[field.name] != repr(field.default)]
        return f"Transform({', '.join(f'{name}={shown[name]}' for name in changed)})"


def _bounds(value: Any) -> tuple[float, float]:
    bounds = np.asarray(value, float)
    if bounds.shape != (2,) or not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise ArgumentError(f"pixel_range must be (lowest, highest), got {value!r}")
    return bounds[0].item(), bounds[1].item()


def _constant(name: str, value: npt.ArrayLike | None, ranks: tuple[int, ...]) -> np.ndarray | None:
    if value is None:
        return None
    array = np.array(value, np.float32)
    array = array.ravel() if array.shape[1:] == (1, 1) else array
    if array.ndim not in ranks or not np.isfinite(array).all():
        image = ", or a (channels, height, width) image" if 3 in ranks else ""
        raise ArgumentError(f"{name} must be a finite number or one a channel{image}; got shape {array.shape}")
    array.flags.writeable = False
    return array


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(
    transform: Transform, task: _tasks.Task, images: jax.Array, targets: PyTree, key: jax.Array | None
) -> tuple[jax.Array, PyTree]:
    x = _checks.widened(images)
    if x.ndim == 3 and targets is None:
        return _apply(transform, None, jnp.asarray(images)[None], None, key)[0][0], None
    if x.ndim != 4:
        raise ArgumentError(f"images must be NCHW, or one CHW image; got shape {x.shape}")
    pictures = targets is not None and task.are_pictures(targets, x.shape[2:])
    aligned = pictures and targets.shape[-2:] == x.shape[2:]
    if transform.size not in (None, x.shape[2:]):
        if not transform.resize:
            raise ArgumentError(f"the transform takes {transform.size} images, got {x.shape}; resize=True scales them")
        x = transform.framing.array(images)
        targets = transform.framing.labels(targets) if aligned else targets
    elif targets is None and _only_standardizes(transform, images):
        terms = (each if each is not None else default for each, default in [(transform.mean, 0), (transform.scale, 1)])
        return standardize(images, *(np.full(x.shape[1], term, np.float32) for term in terms)), None
    x = x[:, ::-1] if transform.bgr else x
    x = (x - _per_pixel("mean", transform.mean, 0, x)) * _per_pixel("scale", transform.scale, 1, x)
    cut = _cutter(transform, x.shape, key)
    if aligned:
        targets = cut(targets)
    elif pictures:
        if transform.crop == "random":
            raise ArgumentError(
                f"masks {targets.shape} cannot follow a random crop of images {x.shape}; match their sizes"
            )
        targets = _cutter(Transform(mirror=transform.mirror), (len(x), 1, *targets.shape[-2:]), key)(targets)
    return cut(x), targets


def _only_standardizes(transform: Transform, images: jax.Array) -> bool:
    """Tell whether the kernel for a mean and a scale does all that there is to do to some images of the right size."""
    uncut = transform.crop == "center" and transform.crop_size in (None, images.shape[2:]) and not transform.padding
    by_channel = all(np.shape(term) in ((), images.shape[1:2]) for term in (transform.mean, transform.scale))
    as_they_are = uncut and transform.mirror == "never" and not transform.bgr
    return as_they_are and by_channel and images.dtype in ("uint8", "float32") and is_whole(jax.typeof(images))


def _per_pixel(name: str, value: np.ndarray | None, default: int, x: jax.Array) -> ArrayLike:
    if value is None or value.ndim == 0:
        return default if value is None else value
    if value.shape != x.shape[1 : 1 + value.ndim]:
        raise ArgumentError(f"{name} has shape {value.shape}, which does not fit NCHW images {x.shape}")
    return value[None, :, None, None] if value.ndim == 1 else value[None]


def source_pixels(start: Any, count: int, size: int) -> Any:
    """Give the pixels that a crop from `start` reads along an axis, reflected at the edges."""
    return size - 1 - abs(size - 1 - abs(start + np.arange(count)))


def _cutter(transform: Transform, shape: _checks.Shape, key: jax.Array | None) -> Callable[[jax.Array], jax.Array]:
    """Make the choices for a batch, and return the function that crops and mirrors by them."""
    size = shape[2], shape[3]
    start, room = transform.offsets(size)
    out = _checks.pair("crop_size", transform.crop_size or size)

    def cut(x: jax.Array, top: ArrayLike, left: ArrayLike, mirror: ArrayLike) -> jax.Array:
        rows, cols = source_pixels(top, out[0], size[0]), source_pixels(left, out[1], size[1])
        return x.take(rows, -2, mode="clip").take(jnp.where(mirror, cols[::-1], cols), -1, mode="clip")

    if "random" not in (transform.crop, transform.mirror):
        unchanged = start == (0, 0) and out == size and transform.mirror == "never"
        return lambda x: x if unchanged else cut(x, *start, transform.mirror == "always")
    if key is None:
        raise ArgumentError("a random crop or mirror needs key=; for_testing() gives the transform without them")
    one_key = key.ndim == (0 if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else 1)
    keys = jax.random.split(key, shape[0]) if one_key else key

    def cut_at_random(key: jax.Array, x: jax.Array) -> jax.Array:
        top, left, coin = jax.random.randint(key, (3,), 0, np.array([room[0] + 1, room[1] + 1, 2]))
        corner = (top - transform.padding, left - transform.padding) if transform.crop == "random" else start
        return cut(x, corner[0], corner[1], coin == 1 if transform.mirror == "random" else transform.mirror == "always")

    return functools.partial(jax.vmap(cut_at_random), keys)
