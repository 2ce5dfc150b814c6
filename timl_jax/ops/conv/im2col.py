"""The `"im2col"` method: copy every window out as a column, and multiply once."""

from timl_jax.ops.conv.factored import Factored, patches, permute, reshape
from timl_jax.ops.conv.problem import Problem


def kernels(problem: Problem) -> Factored:
    """Factor the convolution as `[filters, channels·taps] @ [channels·taps, pixels]` for each group."""
    windows, groups = problem.windows, problem.groups
    outer = problem.filters // groups
    inner = problem.channels // groups * windows.rows.window * windows.cols.window
    return Factored(
        problem,
        encode_x=patches(windows)
        >> permute(0, 1, 3, 2, 4)
        >> reshape((problem.channels, *windows.window), (groups, inner)),
        encode_w=reshape(problem.shapes["w"], (groups, outer, inner)),
        decode_y=reshape((groups, outer), (problem.filters,)),
    )
