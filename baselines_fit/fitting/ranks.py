"""Lets a model join a group from within processes that the user starts, as in rllab."""

from typing import Any

from .. import checks
from ..logs.logger import TabularLogger
from ..parallel.shared_memory import Rendezvous, SharedMemoryGroup
from .core import Core


def arrange_rendezvous(core: Core[Any], n_parallel: int, timeout: float) -> None:
    core.rendezvous = Rendezvous(checks.integer("n_parallel", n_parallel), timeout)


def join_rendezvous(core: Core[Any], rank: int) -> None:
    if core.rendezvous is None:
        raise ValueError(
            "init_rank needs init_par_objs(n_parallel) in the parent first, and the model "
            "passed to Process as an argument"
        )
    rank = checks.integer("rank", rank, 0)
    if rank >= core.rendezvous.size:
        raise ValueError(f"rank must be from 0 to {core.rendezvous.size - 1}, got {rank}")
    core.options = core.options._replace(group=SharedMemoryGroup(core.rendezvous, rank))
    if rank > 0 and isinstance(core.options.logger, TabularLogger):
        core.options.logger.stop_writing()
