"""Keeps a second process from writing into a run's directory."""

import os
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The file stays when the lock is released, since readers know a log of ours by it.
LOCK_NAME = ".lock"
_WAIT_SECONDS = 0.5  # The workers of a parent that was just killed take a moment to end.

# A process has one lock for each file, which counts its holds. The key has the process, since a
# forked child holds nothing, and the inode, since a directory may be deleted and made again.
_locks: weakref.WeakValueDictionary[tuple[int, Path, int], Any] = weakref.WeakValueDictionary()


def hold(directory: Path, holder: object) -> Callable[[], None] | None:
    """Hold a directory while ``holder`` lives, and return a function that frees it sooner.

    A process may hold one twice. A system without locks is no reason to stop, and gives None.
    """
    warnings.filterwarnings("ignore", "only soft file lock is available")
    import filelock  # This takes long, and warns on a system that has no locks.

    file = directory.resolve() / LOCK_NAME
    if not file.exists():
        file.touch()
    process = os.getpid()
    key = (process, file, file.stat().st_ino)
    try:
        new = filelock.FileLock(file, _WAIT_SECONDS, thread_local=False, preserve_lock_file=True)
        lock = _locks.setdefault(key, new)
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"{directory} is being written by another process; wait for it, or "
            "choose another directory"
        ) from None
    except PermissionError:
        raise
    except (NotImplementedError, OSError, ValueError):
        return None

    def release() -> None:
        if os.getpid() == process:
            lock.release()

    return weakref.finalize(holder, release)
