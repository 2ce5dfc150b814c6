"""File errors that name the file, and writes that are whole or absent."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timl_jax._errors import DTypeError, FileError, FormatError, MissingFileError, TimlError

PathLike = str | os.PathLike[str]

_PARTIAL = ".partial"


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
    try:
        # A folder, since some writers make temporary files of their own beside the one that they are given.
        with tempfile.TemporaryDirectory(_PARTIAL, _prefix(target), target.parent) as folder:
            (temporary := Path(folder, "file")).touch()
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)
            temporary.replace(target)
    except TimlError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


def remove_partial(path: PathLike) -> None:
    """Delete what a killed process left of its write to `path`."""
    target = as_path(path).resolve()
    for leftover in target.parent.glob(f"{glob.escape(_prefix(target))}{'[!.]' * 8}{_PARTIAL}"):
        shutil.rmtree(leftover, ignore_errors=True)


def _prefix(target: Path) -> str:
    return f".{target.name[:50]}."
