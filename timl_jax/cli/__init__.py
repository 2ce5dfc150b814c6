"""The `timl` command."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from timl_jax._errors import TimlError
from timl_jax.cli._parser import parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. A user's mistake is one line on stderr."""
    arguments = parser().parse_args(argv)
    try:
        with _stdout_to_stderr():
            fields, text = arguments.run(arguments)
    except TimlError as error:
        print(f"timl: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"timl: {interrupt if interrupt.args else 'interrupted'}", file=sys.stderr)
        return 130
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(_finite(fields)) if arguments.json else text, flush=True)
    return 0


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result: Gloo, which joins CPU processes, prints there from C++."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
