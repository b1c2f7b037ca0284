"""Ends a rank's MPI groups together when it exits, so that no job hangs.

MPI_Finalize waits for all ranks. So a rank that ends must first release those that wait for it in
a group, and one that has failed must abort the job, since the others may wait anywhere.
"""

import atexit
import sys
from collections.abc import Callable
from functools import cache
from types import TracebackType
from typing import Any, NamedTuple

from .waiting import wait_until

_GRACE_SECONDS = 5.0  # After a failure, the other ranks have this long to end by themselves.


class Member(NamedTuple):
    """What the exit needs of this rank's part in a group."""

    size: int
    abandon: Callable[[BaseException], None]
    announce_exit: Callable[[], None]
    all_have_exited: Callable[[], bool]
    has_timed_out: Callable[[], bool]


class _GaveUpError(Exception):
    """The wait for the other ranks is over."""


class _Exit:
    """The one exit handler of a process. With one for each group, each would wait for the next."""

    def __init__(self, mpi: Any) -> None:
        self.groups: list[Member] = []
        self._mpi = mpi
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_uncaught
        atexit.register(self._leave)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._previous_hook(kind, error, trace)
        if not self._mpi.Is_finalized():
            for group in self.groups:
                group.abandon(error)

    def _leave(self) -> None:
        if self._mpi.Is_finalized():
            return
        for group in self.groups:
            group.announce_exit()
        # Python keeps an uncaught exception here, even if the program has replaced our hook.
        raised = hasattr(sys, "last_value")
        failed = raised or any(group.has_timed_out() for group in self.groups)
        # Nothing is known of the ranks that share no group with this one.
        knows_all = max(group.size for group in self.groups) == self._mpi.COMM_WORLD.Get_size()
        # Under `python -m mpi4py`, mpi4py aborts after this handler if the exit status is not 0.
        may_give_up = failed or "mpi4py.run" in sys.modules

        def all_have_exited() -> bool:
            exited = [group.all_have_exited() for group in self.groups]  # Each must take messages.
            return all(exited) and (knows_all or not failed)

        def check(waited: float) -> None:
            if may_give_up and waited > _GRACE_SECONDS:
                raise _GaveUpError

        try:
            wait_until(all_have_exited, check)
        except _GaveUpError:
            if failed:
                self._abort()

    def _abort(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self._mpi.COMM_WORLD.Abort(1)


@cache
def _exit_of_process(mpi: Any) -> _Exit:
    return _Exit(mpi)


def leave_at_exit(mpi: Any, group: Member) -> None:
    _exit_of_process(mpi).groups.append(group)
