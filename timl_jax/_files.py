"""File errors that name the file, and writes that are whole or absent."""

import contextlib
import glob
import os
import shutil
import stat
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
    if os.fspath(path).startswith("~"):
        return Path(os.path.expanduser(path))  # unlike Path's own, it leaves an unknown user's name as it is
    return path if isinstance(path, Path) else Path(path)


def same_file(first: PathLike, second: PathLike) -> bool:
    """Tell whether two paths lead to one file, which need not exist yet."""
    with contextlib.suppress(OSError):
        return as_path(first).samefile(as_path(second))
    return _resolved(first) == _resolved(second)


def _resolved(path: PathLike) -> Path:
    return Path(os.path.realpath(as_path(path)))  # unlike Path.resolve, it never raises on a loop of links


def _is_special(path: Path) -> bool:
    """Tell whether a path is a pipe, a socket or a device, which could make a reader wait for ever."""
    try:
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    except OSError:
        return False


@contextlib.contextmanager
def reading(path: PathLike, what: str, *corruption: type[BaseException]) -> Iterator[Path]:
    """Report a failure to read `path` as one line. `corruption` is what its decoder raises on a bad file."""
    failures: tuple[type[BaseException], ...] = (OSError, *corruption)
    try:
        if _is_special(resolved := as_path(path)):
            raise FileError(f"cannot read {path}: it is a device or a pipe, not a file")
        yield resolved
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
    target = _resolved(path)
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    if not stat.S_ISREG(mode):
        raise FileError(f"cannot write {path}: it is a {'folder' if stat.S_ISDIR(mode) else 'device or a pipe'}")
    if not target.parent.is_dir():
        raise MissingFileError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a temporary path to write, and move it over `path` once it is whole and on the disk."""
    check_writable(path)
    target = _resolved(path)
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
    target = _resolved(path)
    for leftover in target.parent.glob(f"{glob.escape(_prefix(target))}{'[!.]' * 8}{_PARTIAL}"):
        shutil.rmtree(leftover, ignore_errors=True)


def _prefix(target: Path) -> str:
    return f".{target.name[:50]}."
