"""The errors that the package raises. Each names what came and, where there is one, the cure."""

import contextlib
from collections.abc import Iterator

_command_line = False


def cure(python: str, command: str) -> str:
    """Choose the wording that works in the interface being used: Python, or the `timl` command."""
    return command if _command_line else python


@contextlib.contextmanager
def on_the_command_line() -> Iterator[None]:
    """Have errors name the command's options, on every thread."""
    global _command_line
    _command_line = True
    try:
        yield
    finally:
        _command_line = False


class TimlError(Exception):
    """The base of every error that a caller's input can cause.

    >>> try:
    ...     timl.max_pool(jnp.ones((1, 4, 4)), 0)
    ... except timl.TimlError as error:
    ...     print(error)
    window must be at least 1, got 0
    """


class ArgumentError(TimlError, ValueError):
    """A shape, an option or a value that cannot be used."""


class DTypeError(ArgumentError, TypeError):
    """A type or dtype that cannot be used."""


class FileError(TimlError, OSError):
    """A file that cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder that does not exist."""


class FormatError(FileError, ValueError):
    """A file that is truncated, corrupt or of another format."""


class DivergenceError(TimlError, FloatingPointError, ValueError):
    """Training reached a loss or a weight that is not finite."""


class MissingExtraError(TimlError, ImportError):
    """An optional dependency that is not installed."""
