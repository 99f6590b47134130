"""Atomic writes, content hashes and the cache directory."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from uw_d2.errors import UserError

PARTIAL_SUFFIX = ".partial"
_HASH_LENGTH = 24
_TIMESTAMP_RESOLUTION_SECONDS = 2


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, it is synced and renamed to ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(_generate_temporary_name())
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` if the block succeeds."""
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextmanager
def atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a hidden directory, whose entries move into ``directory`` if the block succeeds."""
    temporary_directory = directory / _generate_temporary_name()
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        for entry in list(temporary_directory.iterdir()):
            entry.rename(directory / entry.name)
    finally:
        shutil.rmtree(temporary_directory)


def write_bytes(path: Path, content: bytes) -> None:
    """Atomically write ``content`` to ``path``, creating its parent directories."""
    with atomic_write(path) as file:
        file.write(content)


def hash_bytes(content: bytes) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of ``content``."""
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]


def hash_file(path: Path) -> str:
    """Hash the content of ``path``. The result is memoized until the file changes."""
    try:
        status = path.stat()
        # A second write within the file system's time resolution would not change the times.
        if time.time() - max(status.st_mtime, status.st_ctime) < _TIMESTAMP_RESOLUTION_SECONDS:
            return _hash_file_content(path)
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _hash_file_version(path, version)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None


@lru_cache(maxsize=2**20)
def _hash_file_version(path: Path, version: tuple[int, ...]) -> str:
    return _hash_file_content(path)


def _hash_file_content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HASH_LENGTH]


def hash_file_sampled(path: Path) -> str:
    """Hash the size of ``path`` and 16 evenly spaced 1 MiB blocks of it, for large videos."""
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            hasher = hashlib.sha256(str(file_size).encode())
            for offset in sorted({max(file_size - 2**20, 0) * n // 15 for n in range(16)}):
                file.seek(max(offset, file.tell()))
                hasher.update(file.read(offset + 2**20 - file.tell()))
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None
    return hash_bytes(hasher.digest())


def get_cache_directory() -> Path:
    """Return the directory of derived files. They are regenerated, so it is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uw_d2"
    return Path(os.environ.get("UW_D2_CACHE") or default).absolute()


def cache_content(subdirectory: str, content: bytes, suffix: str = "") -> Path:
    """Store ``content`` under its hash, so that the entry is never stale, and return its path.

    Args:
        subdirectory: The directory within the cache.
        content: The file's content.
        suffix: The file's suffix, with its dot.
    """
    path = get_cache_directory() / subdirectory / (hash_bytes(content) + suffix)
    if not path.exists():
        write_bytes(path, content)
    return path


def _generate_temporary_name() -> str:
    return f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
