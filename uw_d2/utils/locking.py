"""An exclusive lock on an output directory, so that two commands cannot overwrite each other."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from uw_d2.errors import UserError

LOCK_FILE = ".lock"


@contextmanager
def lock_directory(
    directory: Path, lock_name: str = LOCK_FILE, timeout: float = 0
) -> Iterator[None]:
    """Create ``directory``, and hold its lock during the block.

    Check the directory's content inside the block. The lock ends with the process, even after
    ``kill -9``. If the block raises and leaves a directory that it created empty, that directory
    is deleted.

    Args:
        directory: The output directory.
        lock_name: The hidden lock file in it.
        timeout: Seconds to wait for the lock.

    Raises:
        UserError: ``directory`` is a file, or another process or thread holds the lock.
    """
    if directory.is_file():
        raise UserError(f"{directory} is already in use: expected a directory, got a file.")
    is_new, lock_path = not directory.exists(), directory / lock_name
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire_lock(lock_path, timeout)
    except Timeout:
        raise UserError(
            f"{directory} is locked by another running command. Wait until it ends, or choose "
            "another directory with -o."
        ) from None
    try:
        yield
    except BaseException:
        if is_new and list(directory.iterdir()) == [lock_path]:
            with suppress(OSError):
                lock_path.unlink()
                directory.rmdir()
        raise
    finally:
        lock.release()


def _acquire_lock(path: Path, timeout: float) -> BaseFileLock:
    try:
        (lock := FileLock(path)).acquire(timeout)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # A network file system without locks still creates files atomically.
        (soft_lock := SoftFileLock(path.with_name(f"{path.name}.soft"))).acquire(timeout)
        return soft_lock
    return lock
