"""Ends a rank's MPI groups together when it exits, so that no job hangs.

MPI_Finalize waits for all ranks. So a rank that ends must first release those that wait for it in
a group, and one that has failed must abort the job, since the others may wait anywhere.
"""

import atexit
import sys
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .waiting import wait_until

if TYPE_CHECKING:
    from .mpi import MPIGroup

_GRACE_SECONDS = 5.0  # After a failure, the other ranks have this long to end by themselves.
_groups: list["MPIGroup"] = []


def leave_at_exit(mpi: Any, group: "MPIGroup") -> None:
    """One handler serves all groups. With one for each group, each would wait for the next."""
    if not _groups:
        _abandon_on_uncaught(mpi)
        atexit.register(_leave, mpi)
    _groups.append(group)


def _abandon_on_uncaught(mpi: Any) -> None:
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous_hook(kind, error, trace)
        if not mpi.Is_finalized():
            for group in _groups:
                group.abandon(error)

    sys.excepthook = hook


def _leave(mpi: Any) -> None:
    if mpi.Is_finalized():
        return
    for group in _groups:
        group.announce_exit()
    # Python keeps an uncaught exception here, even if the program has replaced our hook.
    raised = hasattr(sys, "last_value")
    failed = raised or any(group.has_timed_out() for group in _groups)
    # Nothing is known of the ranks that share no group with this one.
    knows_all = max(group.size for group in _groups) == mpi.COMM_WORLD.Get_size()
    # Under `python -m mpi4py`, mpi4py aborts after this handler if the exit status is not 0.
    may_give_up = failed or "mpi4py.run" in sys.modules

    def all_have_exited() -> bool:
        exited = [group.all_have_exited() for group in _groups]  # Each must take messages.
        return all(exited) and (knows_all or not failed)

    def check(waited: float) -> None:
        if may_give_up and waited > _GRACE_SECONDS:
            raise TimeoutError

    try:
        wait_until(all_have_exited, check)
    except TimeoutError:
        if failed:
            sys.stdout.flush()
            sys.stderr.flush()
            mpi.COMM_WORLD.Abort(1)
