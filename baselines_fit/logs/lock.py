"""Keeps a second process from writing into a run's directory."""

import os
import threading
import time
from pathlib import Path

LOCK_NAME = ".lock"

_guard = threading.Lock()
# POSIX locks belong to a process and end with it, but closing any handle of the file frees them.
_held: dict[tuple[int, int, int], list[int]] = {}


def _locked(handle: int) -> bool:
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
    """A process may hold the same directory several times."""

    def __init__(self, directory: Path) -> None:
        file = directory / LOCK_NAME
        with _guard:
            if not file.exists():
                file.touch()
            status = file.stat()
            self._key: tuple[int, int, int] | None = (os.getpid(), status.st_dev, status.st_ino)
            handle = os.open(file, os.O_RDWR)
            if not _locked(handle):
                os.close(handle)
                raise ValueError(
                    f"{directory} is being written by another process; wait for it, or "
                    "choose another directory"
                )
            self._holders = _held.setdefault(self._key, [0])
            self._holders[0] += 1
            self._holders.append(handle)

    def release(self) -> None:
        key, self._key = self._key, None
        if key is not None and key[0] == os.getpid():
            self._holders[0] -= 1
            if self._holders[0] == 0:
                for handle in _held.pop(key)[1:]:
                    os.close(handle)
