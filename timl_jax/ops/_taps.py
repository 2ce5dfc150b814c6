"""Reading and combining the taps of sliding windows.

Forward and backward, these are gathers through constant tables. XLA's CPU backend fuses those and runs them
at the speed of a copy, where stacked slices, interior padding and scatters are 3 to 50 times slower.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timl_jax._checks import AnyArray
from timl_jax._windows import Slide
from timl_jax.ops._layout import Axes, along

Combine = Callable[[jax.Array, jax.Array], jax.Array]

_UNROLLED = 16


def take(x: jax.Array, table: AnyArray, axis: int) -> jax.Array:
    """Replace `axis` by the axes of `table`, whose entries are clamped to it."""
    if isinstance(table, np.ndarray) and np.array_equal(table, np.arange(x.shape[axis])):
        return x
    return jnp.take(x, table, axis=axis, mode="clip")


def take_or_zero(x: jax.Array, table: AnyArray, axis: int) -> jax.Array:
    """Like `take`, with zero for the entries outside the axis."""
    inside = (table >= 0) & (table < x.shape[axis])
    taken = take(x, table, axis)
    if isinstance(inside, np.ndarray) and inside.all():
        return taken
    return jnp.where(along(inside, axis, taken.ndim), taken, 0)


def reduce_rows(read: Callable[..., jax.Array], combine: Combine, *tables: np.ndarray) -> jax.Array:
    """Combine `read(row)` over the rows of tables, in order. Long tables loop, to keep compiling short."""
    if len(tables[0]) <= _UNROLLED:
        return functools.reduce(combine, map(read, *tables, strict=True))
    first, rest = read(*(table[0] for table in tables)), [table[1:] for table in tables]
    return lax.scan(lambda carry, rows: (combine(carry, read(*rows)), None), first, rest, unroll=4)[0]


def reduce_grid(
    read: Callable[..., jax.Array],
    combine: Combine,
    images: Sequence[jax.Array],
    tables: Sequence[Sequence[np.ndarray]],
    axes: Axes,
) -> jax.Array:
    """Run `reduce_rows` over every pair of a row of `tables[0]`, down, and one of `tables[1]`, across.

    The first table of each axis gives the pixels to `take`. `read` gets those of each image, and then the
    entries of any other tables, shaped to broadcast.
    """

    def down(rows: AnyArray, *row_entries: AnyArray) -> jax.Array:
        def across(cols: AnyArray, *col_entries: AnyArray) -> jax.Array:
            return read(
                *(take(take(x, rows, axes.row), cols, axes.col) for x in images),
                *(along(entries, axes.row, images[0].ndim) for entries in row_entries),
                *(along(entries, axes.col, images[0].ndim) for entries in col_entries),
            )

        return reduce_rows(across, combine, *tables[1])

    return reduce_rows(down, combine, *tables[0])


def add_grid(x: jax.Array, tables: Sequence[np.ndarray], axes: Axes) -> jax.Array:
    """Sum the pixels at every pair of a row of each of two tables, leaving out those off the image."""
    masked = [(table, (table >= 0) & (table < size)) for table, size in zip(tables, axes.size(x), strict=True)]
    return reduce_grid(lambda value, row, col: jnp.where(row & col, value, 0), jnp.add, [x], masked, axes)


def add_rows(x: jax.Array, table: np.ndarray, axis: int) -> jax.Array:
    """Sum `take_or_zero` over the rows of a table."""
    return reduce_rows(lambda row: take_or_zero(x, row, axis), jnp.add, table)


def unfold(x: jax.Array, slide: Slide, axis: int) -> jax.Array:
    """Replace an axis of pixels by two, (tap, window), with zeros in the padding."""
    return take_or_zero(x, slide.positions, axis)


def tangent_from(backward: Callable[[jax.Array], jax.Array], output: jax.Array, tangent: jax.Array) -> jax.Array:
    """Apply the linear map whose adjoint is `backward`.

    Reverse mode transposes the result once more, and so runs exactly the gathers of `backward`.
    """
    # The checkpoint keeps the masks of `backward` from being saved at full size.
    return jax.checkpoint(lambda t: jax.linear_transpose(backward, output)(t)[0], prevent_cse=False)(tangent)
