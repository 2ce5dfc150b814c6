"""The process: its arguments, its output, its errors and its exit status."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax

from timl_jax._display import note, printable
from timl_jax._errors import TimlError, on_the_command_line
from timl_jax.cli._code_cache import keeping_compiled
from timl_jax.cli._parser import parser

_INTERRUPTED = 130


def run() -> NoReturn:
    """Be the `timl` process."""
    # The next file to be opened would take the number of a closed stream, and then get what is printed there.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    arguments = parser().parse_args()  # before the cache is checked, which help and a mistyped option need not wait for
    with keeping_compiled():
        status = _execute(arguments)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if status == _INTERRUPTED:
        os._exit(status)  # a compilation may be under way, which a normal exit waits for or crashes
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. A user's mistake is one line on stderr."""
    return _execute(parser().parse_args(argv))


def _execute(arguments: argparse.Namespace) -> int:
    try:
        with on_the_command_line(), _stdout_to_stderr():
            fields, lines = arguments.run(arguments)
        _print(json.dumps(_finite(fields)) if arguments.json else lines)
    except (TimlError, OSError) as error:
        note(f"timl: {error}")
        return 1
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        note("timl: out of memory; use a smaller net, smaller images or smaller batches")
        return 1
    except KeyboardInterrupt as interrupt:
        note(f"timl: {interrupt if interrupt.args else 'interrupted'}")
        return _INTERRUPTED
    for failure in fields.get("errors", ()):
        note(f"timl: {failure['error']}")
    return 1 if fields.get("errors") else 0


def _print(text: str) -> None:
    """Print a result, whose own line breaks and tabs are the only control characters in it."""
    safe = "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(safe.encode(encoding, "backslashreplace").decode(encoding), end="\n" * bool(text), flush=True)


def _finite(value: object) -> object:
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
