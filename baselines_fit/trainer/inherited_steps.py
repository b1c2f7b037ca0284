"""The steps that an off-policy run takes over from the run of ``start_from``, in the same task.

With only the steps of a good policy, a critic forgets what leads to a fall, and the policy drifts
into one. In a changed task the old steps mislead it. So they are taken only if both runs record the
same environment, and this one repeats whole episodes of the other to the bit.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..algorithms import ALGORITHMS
from ..algorithms.off_policy import OffPolicy
from ..baselines.outliers import histogram_in
from ..checks import Array
from ..critics.sources import inherit
from ..data.batch import Batch, joined
from ..errors import warn
from ..fitting.core import OWN_PREFIX
from ..fitting.model import core_of
from ..optimizers.context import State
from ..parallel.group import gather_bytes, together
from ..runs.checkpoints import newest_checkpoint, newest_states, steps_in
from ..runs.resuming import BEST_FILE, saved_settings
from ..storage.files import MAX_BYTES, pack, unpack
from ..storage.migrations.states import migrated_state
from ..storage.state_dicts import prefixed, under

_OF_THE_TASK = ("env", "env_kwargs", "wrappers", "environment")
_WITHOUT = "so the critic begins without the steps of start_from"


class Past(NamedTuple):
    """A run as it was at one time, since it may go on while several seeds start from it.

    Its steps may be many, so they are read only if they are used.
    """

    run: Path
    task: Any
    steps: int  # A rank had taken so many.
    histogram: State  # This is of all the ranks' rewards.


def past_in(start: Path) -> Past | None:
    """``start`` is a run's directory, or a policy's file which may lie in that of its run."""
    run = start.parent if start.name in (BEST_FILE, "policy.npz") else start
    if not steps_in(run / "checkpoints"):
        return None
    try:
        settings = saved_settings(run)
        if not issubclass(ALGORITHMS.get(str(settings.get("algo")), object), OffPolicy):
            return None
        checkpoint = newest_checkpoint(run / "checkpoints", MAX_BYTES)
    except ValueError as error:
        warn(f"{error}; {_WITHOUT}")
        return None
    critic = _critic_in(under("0/", checkpoint))
    return Past(run, _task_in(settings), int(critic[f"{OWN_PREFIX}count"]), histogram_in(critic))


def inherit_steps(algorithm: OffPolicy, past: Past | None, settings: Mapping[str, Any]) -> int:
    """Give each rank's new critic a share of the steps, and return how many there are in all.

    ``settings`` are as the new run records them. Only rank 0 is sure to see the other run's files.
    """
    group = algorithm.group

    def read() -> dict[str, Array]:
        if group.rank != 0 or past is None or past.task != _task_in(settings):
            return {}
        return _repeatable_steps(algorithm, past)

    arrays = together(group, read)
    if group.size > 1:
        arrays = unpack(gather_bytes(group, pack(arrays))[0])
    if not arrays:
        return 0
    steps = Batch(under("steps.", arrays))
    start, stop = (rank * len(steps) // group.size for rank in (group.rank, group.rank + 1))
    inherit(algorithm.critic, steps.select(slice(start, stop)), histogram_in(arrays))
    return len(steps)


def _repeatable_steps(algorithm: OffPolicy, past: Past) -> dict[str, Array]:
    """Return the steps of all ranks and the histogram of their rewards, or else nothing."""
    try:
        ranks = newest_states(past.run / "checkpoints", MAX_BYTES)
    except ValueError as error:
        warn(f"{past.run}: {error}; {_WITHOUT}")
        return {}
    if not algorithm.collector.repeats(under("sampler/", ranks[0])):
        return {}

    memory = core_of(algorithm.critic).memory
    buffers = [memory.restored(under(OWN_PREFIX, _critic_in(each))).buffer for each in ranks]
    parts = [part for buffer in buffers for part in buffer.before(past.steps)]
    if not parts:
        return {}
    return {**prefixed("steps.", joined(parts).with_columns().columns), **past.histogram}


def _critic_in(states: State) -> State:
    return migrated_state("QCritic", under("baseline/", states))


def _task_in(settings: Mapping[str, Any]) -> Any:
    return json.loads(json.dumps([settings.get(name) for name in _OF_THE_TASK]))
