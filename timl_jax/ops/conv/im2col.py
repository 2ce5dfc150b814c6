"""The `"im2col"` method: copy every window out as a column, and multiply once."""

from timl_jax.ops.conv.factored import STORED, Factored, patches, permute, reshape
from timl_jax.ops.conv.problem import Problem


def kernels(problem: Problem) -> Factored:
    """Factor the convolution as `[filters, channels·taps] @ [channels·taps, pixels]` for each group."""
    windows, groups = problem.windows, problem.groups
    outer = problem.filters // groups
    inner = problem.channels // groups * windows.rows.window * windows.cols.window
    weights = reshape(problem.shapes["w"], (groups, outer, inner))
    return Factored(
        problem,
        encode_x=patches(windows)
        >> permute(0, 1, 3, 2, 4)
        >> reshape((problem.channels, *windows.window), (groups, inner)),
        encode_w=weights,
        encode_w_transposed=weights >> permute(0, 2, 1),
        decode_y=(STORED >> reshape((problem.filters,), (groups, outer))).T,
    )
