"""The geometry of sliding windows, shared by convolution, im2col, pooling and shape inference."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from timl_jax import _checks
from timl_jax._checks import IntOrPair, Pair
from timl_jax._errors import ArgumentError

Padding = int | Sequence[int | Sequence[int]] | Literal["valid", "same", "full"]

MAX_PADDING, MAX_GROWN_SIDE = 2**16, 2**24


@dataclasses.dataclass(frozen=True)
class Slide:
    """`count` windows of `window` taps that slide along an axis of `size` pixels, padded at both ends."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @classmethod
    def over_each(cls, size: int) -> Slide:
        """Put a window of one tap on each pixel."""
        return cls(size, 1, 1, 1, 0, 0, size)

    @property
    def span(self) -> int:
        """The pixels from a window's first tap to its last."""
        return (self.window - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image. Negative if it stops short."""
        return (self.count - 1) * self.stride + self.span - self.before - self.size

    @property
    def starts(self) -> np.ndarray:
        """The pixel under each window's first tap."""
        return np.arange(self.count) * self.stride - self.before

    @property
    def positions(self) -> np.ndarray:
        """The pixel under each (tap, window). Those in the padding are outside `range(size)`."""
        return np.arange(self.window)[:, None] * self.dilation + self.starts

    @property
    def inside(self) -> np.ndarray:
        """Whether each (tap, window) is on the image."""
        return (self.positions >= 0) & (self.positions < self.size)

    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        """Invert `positions`: the taps and the windows that read each pixel, as two (depth, size) tables.

        Both hold -1 where a pixel has fewer than `depth` readers.
        """
        taps, windows = np.nonzero(self.inside)
        places = places_by_key(self.positions[taps, windows], self.size)
        return np.append(taps, -1)[places], np.append(windows, -1)[places]


def places_by_key(keys: np.ndarray, size: int) -> np.ndarray:
    """Tabulate where each of `range(size)` stands in `keys`, as columns that are filled up with -1."""
    order = np.argsort(keys, kind="stable")
    ranks = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    table = np.full((ranks.max(initial=0) + 1, size), -1)
    table[ranks, keys[order]] = order
    return table


class Windows(NamedTuple):
    """Windows that slide down the rows and across the columns of an image."""

    rows: Slide
    cols: Slide

    @property
    def size(self) -> Pair:
        """The input's (height, width)."""
        return self.rows.size, self.cols.size

    @property
    def window(self) -> Pair:
        """A window's (height, width), in taps."""
        return self.rows.window, self.cols.window

    @property
    def out(self) -> Pair:
        """The output's (height, width)."""
        return self.rows.count, self.cols.count

    @classmethod
    def over(
        cls,
        size: Sequence[int],
        window: IntOrPair,
        stride: IntOrPair = 1,
        padding: Padding = 0,
        dilation: IntOrPair = 1,
        ceil_mode: bool = False,
    ) -> Windows:
        """Check the options, and place as many windows as fit on an image of `size`."""
        size, window = _checks.pair("the image size", size), _checks.pair("window", window)
        stride, dilation = _checks.pair("stride", stride), _checks.pair("dilation", dilation)
        slides = []
        for axis in range(2):
            slide = Slide(size[axis], window[axis], stride[axis], dilation[axis], 0, 0, 0)
            before, after = _sides(padding, axis, slide)
            room = slide.size + before + after - slide.span
            count = (-(-room // slide.stride) if ceil_mode else room // slide.stride) + 1
            if ceil_mode and (count - 1) * slide.stride >= slide.size + before:
                count -= 1
            if count < 1:
                raise ArgumentError(
                    f"a window of {window} with dilation {dilation} is larger than the {size} image "
                    f"with padding {padding!r}; use a smaller window or more padding"
                )
            slides.append(dataclasses.replace(slide, before=before, after=after, count=count))
        return cls(*slides)

    @classmethod
    def pooling(
        cls,
        size: Sequence[int],
        window: IntOrPair,
        stride: IntOrPair | None = None,
        padding: Padding = 0,
        ceil_mode: bool = True,
        output_size: IntOrPair | None = None,
    ) -> Windows:
        """Place pooling windows, each of which must touch the image."""
        stride = window if stride is None else stride
        windows = cls.over(size, window, stride, padding, 1, ceil_mode or output_size is not None)
        if output_size is not None:
            counts = _checks.pair("output_size", output_size)
            windows = cls(*(dataclasses.replace(s, count=n) for s, n in zip(windows, counts, strict=True)))
        if any(max(slide.before, slide.overhang) >= slide.window for slide in windows):
            raise ArgumentError(
                f"with padding {padding!r} and output size {windows.out}, a {windows.window} window misses "
                f"the {windows.size} image; keep the padding below the window, or ask for a smaller output"
            )
        return windows

    @classmethod
    def producing(
        cls,
        count: Pair,
        window: IntOrPair,
        stride: IntOrPair,
        padding: Padding,
        dilation: IntOrPair,
        output_padding: IntOrPair,
    ) -> Windows:
        """Place `count` windows on the smallest image that has them, grown by `output_padding`."""
        window, extra = _checks.pair("window", window), _checks.pair("output_padding", output_padding, 0)
        stride, dilation = _checks.pair("stride", stride), _checks.pair("dilation", dilation)
        slides = []
        for axis in range(2):
            slide = Slide(count[axis] * stride[axis], window[axis], stride[axis], dilation[axis], 0, 0, count[axis])
            before, after = _sides(padding, axis, slide)
            size = (slide.count - 1) * slide.stride + slide.span - before - after + extra[axis]
            if extra[axis] >= slide.stride:
                raise ArgumentError(f"output_padding {extra} must be smaller than stride {stride}")
            if padding == "same":
                size = slide.size
            if size < 1:
                raise ArgumentError(f"padding {padding!r} leaves nothing of the output; use less")
            if size > max(MAX_GROWN_SIDE, slide.count):
                raise ArgumentError(f"the output would have a side of {size:,}, past the limit of {MAX_GROWN_SIDE:,}")
            slides.append(dataclasses.replace(slide, size=size, before=before, after=after))
        return cls(*slides)


def _sides(padding: Padding, axis: int, slide: Slide) -> Pair:
    """Return the padding before and after one axis."""
    sides = _unchecked_sides(padding, axis, slide)
    if max(sides) > max(MAX_PADDING, slide.window):
        raise ArgumentError(f"a padding of {max(sides):,} pixels is past the limit of {MAX_PADDING:,}")
    return sides


def _unchecked_sides(padding: Padding, axis: int, slide: Slide) -> Pair:
    if isinstance(padding, str):
        _checks.choice("padding", padding, ("valid", "same", "full"))
        same = max(slide.span - 1 - (slide.size - 1) % slide.stride, 0)
        total = {"valid": 0, "same": same, "full": 2 * (slide.span - 1)}[padding]
        return total // 2, total - total // 2
    if not isinstance(padding, Sequence):
        return _checks.pair("padding", padding, 0)
    if len(padding) != 2:
        raise ArgumentError(
            f"padding must be an integer, (rows, cols) or ((top, bottom), (left, right)); got {padding!r}"
        )
    return _checks.pair("padding", padding[axis], 0)
