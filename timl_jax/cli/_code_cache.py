"""The command line's compiled programs and kernels, kept from one run to the next.

They are machine code, so a folder serves one CPU and one compiler, nobody else may be able to write to it, and a file
stays only while it has the checksum that was recorded for it.
"""

import contextlib
import hashlib
import json
import os
import stat
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs

from timl_jax._files import as_path, replacing
from timl_jax.kernels import host

_CHECKSUMS = "checksums.json"
# Every file is checked on every run, so the oldest go when there are more than this.
_MOST_FILES, _MOST_BYTES = 4000, 2**27


@contextlib.contextmanager
def keeping_compiled() -> Iterator[None]:
    """Use the cache for the rest of this process. If it cannot be used or trusted, do without it."""
    folder, checksums = None, dict[str, int]()
    with contextlib.suppress(OSError, ImportError, RuntimeError):
        if (own := _folder()) is not None:
            checksums, folder = _sweep(own), own
    if folder is None:
        yield
        return
    host().folder = folder
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            _record(folder, checksums)


def _folder() -> Path | None:
    """Give this machine's folder, unless the cache is turned off or is not this user's alone."""
    if not (root := os.environ.get("TIML_CACHE_DIR", platformdirs.user_cache_dir("timl-jax"))):
        return None
    folder = as_path(root) / f"compiled-{hashlib.sha256(host().identity.encode()).hexdigest()[:16]}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()  # a link could lead to files that are not ours to delete
    private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return folder if stat.S_ISDIR(status.st_mode) and private else None


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != _CHECKSUMS and path.is_file()]


def _recorded(folder: Path) -> dict[str, int]:
    try:
        return dict(json.loads((folder / _CHECKSUMS).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return {}


def _sweep(folder: Path) -> dict[str, int]:
    """Delete the files that are damaged, unrecorded or too many, and give the others' checksums."""
    recorded, kept, room = _recorded(folder), dict[str, int](), _MOST_BYTES
    for status, path in sorted(((path.stat(), path) for path in _files(folder)), key=lambda each: -each[0].st_mtime):
        fits = len(kept) < _MOST_FILES and status.st_size <= room
        if fits and recorded.get(path.name) == zlib.crc32(path.read_bytes()):
            kept[path.name], room = recorded[path.name], room - status.st_size
        else:
            path.unlink(missing_ok=True)
    return kept


def _record(folder: Path, known: dict[str, int]) -> None:
    if new := {path.name: zlib.crc32(path.read_bytes()) for path in _files(folder) if path.name not in known}:
        with replacing(folder / _CHECKSUMS) as temporary:
            temporary.write_text(json.dumps(known | new), "ascii")
