"""File errors that name the file, and writes that are whole or absent."""

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from timl_jax._errors import DTypeError, FileError, FormatError, MissingFileError, TimlError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Return a path with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"expected a path, got {type(path).__name__}")
    return Path(path).expanduser()


@contextlib.contextmanager
def reading(path: PathLike, what: str, *corruption: type[BaseException]) -> Iterator[Path]:
    """Report a failure to read `path` as one line. `corruption` is what its decoder raises on a bad file."""
    failures: tuple[type[BaseException], ...] = (OSError, *corruption)
    try:
        yield as_path(path)
    except TimlError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist") from None
    except failures as error:
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {error.filename or path}: {error.strerror}") from None
        cause = " ".join(str(error).split()) or type(error).__name__
        raise FormatError(f"{path} is truncated, corrupt or not {what}: {cause}") from None


def check_writable(path: PathLike) -> None:
    """Refuse a path that cannot be written, before the work that would fill it."""
    target = as_path(path).resolve()
    if target.exists() and not target.is_file():
        raise FileError(f"cannot write {path}: it is a {'folder' if target.is_dir() else 'device or a pipe'}")
    if not target.parent.is_dir():
        raise MissingFileError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a temporary path to write, and move it over `path` once it is whole and on the disk."""
    check_writable(path)
    target = as_path(path).resolve()
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # a private file stays private, whatever the writer made
        temporary.replace(target)
    except TimlError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        temporary.unlink(missing_ok=True)


def remove_partial(path: PathLike) -> None:
    """Delete what a killed process left of its write to `path`."""
    target = as_path(path).resolve()
    for leftover in target.parent.glob(f".{glob.escape(target.name[:100])}.{'?' * 8}.partial"):
        leftover.unlink(missing_ok=True)
