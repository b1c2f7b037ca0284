"""The steps that an off-policy run takes over from the run of ``start_from``, in the same task.

With only the steps of a good policy, a critic forgets what leads to a fall, and the policy drifts
into one. In a changed task the old steps mislead it. So they are taken only if both runs record the
same environment, and this one repeats whole episodes of the other.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..algorithms import ALGORITHMS
from ..algorithms.off_policy import OffPolicy
from ..algorithms.policy import Policy
from ..baselines.outliers import histogram_in
from ..checks import Array
from ..critics.memory import Memory
from ..critics.sources import inherit
from ..data.batch import Batch, joined
from ..envs.examples import examples_in, repeats
from ..envs.making import without_module
from ..envs.seeding import keeping_torchs_generators, seeded_globals
from ..envs.wrappers import is_vector
from ..errors import warn
from ..fitting.core import OWN_PREFIX
from ..fitting.model import core_of
from ..optimizers.context import State
from ..parallel.group import gather_bytes, together
from ..runs.checkpoints import newest_states
from ..runs.resuming import saved_settings
from ..storage.files import MAX_BYTES, pack, unpack
from ..storage.migrations.states import migrated_state
from ..storage.state_dicts import prefixed, under

_POLICY_FILE = re.compile(r"(best|policy(-\d+)?)\.npz")
_WITHOUT = "so the critic begins without the steps of start_from"


class Past(NamedTuple):
    """A run as it was at one time, since it may go on while several seeds start from it.

    Its steps may be many, so they are read only if they are used.
    """

    run: Path
    task: Any
    examples: State
    counts: list[int]  # Each rank had taken so many steps.
    histogram: State  # This is of all the ranks' rewards.


def past_in(start: Path, policy: Policy) -> Past | None:
    """``start`` is the policy's run, or its file, which may lie in the directory of its run."""
    run = start.parent if _POLICY_FILE.fullmatch(start.name) else start
    if not issubclass(ALGORITHMS[core_of(policy).settings["algo"]], OffPolicy):
        return None
    try:
        ranks = newest_states(run / "checkpoints", MAX_BYTES, with_blocks=False)
        examples: dict[str, Array] = {}
        for states in ranks:
            examples |= examples_in(under("sampler/", states))
        if not examples:
            return None
        task, critics = _task_in(saved_settings(run)), list(map(_critic_in, ranks))
    except ValueError as error:
        warn(f"{error}; {_WITHOUT}")
        return None
    counts = [int(critic[f"{OWN_PREFIX}count"]) for critic in critics]
    return Past(run, task, examples, counts, histogram_in(critics[0]))


def refusal_of(past: Past | None, settings: Mapping[str, Any], env: Any) -> str | None:
    """Say why a run that records these settings takes no steps, unless it does take them."""
    if past is None:
        return "that has no checkpoint with a whole episode that can be replayed"
    if is_vector(env) or past.task != _task_in(settings):
        return "that had another environment"
    with seeded_globals([0]), keeping_torchs_generators():
        return None if repeats(env, past.examples) else "the environment did not repeat an episode"


def inherit_steps(algorithm: OffPolicy, past: Past | None) -> int:
    """Give each rank's new critic a share of the steps, and return how many there are in all.

    Only rank 0 has the ``past``, since only it is sure to see the files.
    """
    group, template = algorithm.group, core_of(algorithm.critic).template
    arrays = together(group, lambda: {} if past is None else _read(past, template))
    if group.size > 1:
        arrays = unpack(gather_bytes(group, pack(arrays))[0])
    if not arrays:
        return 0
    steps = Batch(under("steps.", arrays))
    start, stop = (rank * len(steps) // group.size for rank in (group.rank, group.rank + 1))
    inherit(algorithm.critic, steps.select(slice(start, stop)), histogram_in(arrays))
    algorithm.collector.examples = under("examples.", arrays)  # They vouch for these steps.
    return len(steps)


def _read(past: Past, template: Batch) -> dict[str, Array]:
    """Return the steps of all ranks, with what goes with them."""
    parts = []
    try:
        ranks = newest_states(past.run / "checkpoints", MAX_BYTES, with_blocks=True)
        if not ranks:
            raise ValueError("its checkpoints are gone")
        for states, count in zip(ranks, past.counts, strict=True):
            entries = under(OWN_PREFIX, _critic_in(states))
            buffer = Memory.empty(template, int(entries["count"])).restored(entries).buffer
            if buffer.count > count and buffer.oldest > 0:
                warn(f"{past.run} goes on and forgets its oldest steps, so later seeds get fewer")
            parts += buffer.before(count)
    except ValueError as error:
        warn(f"{past.run}: {error}; {_WITHOUT}")
        return {}
    if not parts:
        return {}
    steps = prefixed("steps.", joined(parts).with_columns().columns)
    return {**steps, **past.histogram, **prefixed("examples.", past.examples)}


def _critic_in(states: State) -> State:
    return migrated_state("QCritic", under("baseline/", states))


def _task_in(settings: Mapping[str, Any]) -> Any:
    others = [settings.get(name) for name in ("env_kwargs", "wrappers", "environment")]
    return without_module(str(settings.get("env"))), json.loads(json.dumps(others))
