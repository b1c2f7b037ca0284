"""Keeps a second process from writing into a run's directory."""

import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

LOCK_NAME = ".lock"


class _Key(NamedTuple):
    """Names a lock file and the process that holds it. A forked child does not hold it."""

    process: int
    device: int
    inode: int


@dataclass
class _Holding:
    """One process's hold on a lock file.

    Closing any handle of a file frees the process's POSIX lock on it, so all of the handles stay
    open until the last holder is done.
    """

    holders: int = 0
    handles: list[int] = field(default_factory=list)


_guard = threading.Lock()
_held: dict[_Key, _Holding] = {}


def _try_to_lock(handle: int) -> bool:
    """Lock the file, and return False if another process has it."""
    import fcntl

    for _ in range(10):  # The workers of a parent that was just killed take a moment to end.
        try:
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(0.05)
            continue
        except OSError:  # A file system without locks is no reason to stop.
            pass
        return True
    return False


class DirectoryLock:
    """Holds a directory until `release` or the process's end. A process may hold one twice."""

    def __init__(self, directory: Path) -> None:
        file = directory / LOCK_NAME
        with _guard:
            if not file.exists():
                file.touch()
            status = file.stat()
            self._key: _Key | None = _Key(os.getpid(), status.st_dev, status.st_ino)
            handle = os.open(file, os.O_RDWR)
            if not _try_to_lock(handle):
                os.close(handle)
                raise ValueError(
                    f"{directory} is being written by another process; wait for it, or "
                    "choose another directory"
                )
            self._holding = _held.setdefault(self._key, _Holding())
            self._holding.holders += 1
            self._holding.handles.append(handle)

    def release(self) -> None:
        """Give up this hold. A second call, or one in a forked child, does nothing."""
        key = self._key
        self._key = None
        if key is None or key.process != os.getpid():
            return
        self._holding.holders -= 1
        if self._holding.holders == 0:
            for handle in _held.pop(key).handles:
                os.close(handle)
