"""Keeps a second process from writing into a run's directory."""

import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

# The file stays when the lock is released, since readers know a log of ours by it.
LOCK_NAME = ".lock"
_WAIT_SECONDS = 0.5  # The workers of a parent that was just killed take a moment to end.

# A process has one lock for each file, which counts its holds. The key has the process, since a
# forked child holds nothing, and the inode, since a directory may be deleted and made again.
_locks: WeakValueDictionary[tuple[int, Path, int], Any] = WeakValueDictionary()


@cache
def _filelock() -> Any:
    """Import the library, which takes long. It warns on a system that has no locks."""
    warnings.filterwarnings("ignore", "only soft file lock is available")
    import filelock

    return filelock


class DirectoryLock:
    """Holds a directory until `release` or the process's end. A process may hold one twice."""

    def __init__(self, directory: Path) -> None:
        filelock = _filelock()
        file = directory.resolve() / LOCK_NAME
        if not file.exists():
            file.touch()
        inode = file.stat().st_ino
        self._process = os.getpid()
        self._lock = None
        try:
            new = filelock.FileLock(
                file, _WAIT_SECONDS, thread_local=False, preserve_lock_file=True
            )
            lock = _locks.setdefault((self._process, file, inode), new)
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"{directory} is being written by another process; wait for it, or "
                "choose another directory"
            ) from None
        except PermissionError:
            raise
        except (NotImplementedError, OSError, ValueError):
            return  # A system without locks is no reason to stop.
        self._lock = lock

    def release(self) -> None:
        """Give up this hold. A second call, or one in a forked child, does nothing."""
        if self._lock is not None and self._process == os.getpid():
            self._lock.release()
        self._lock = None
