"""Hooks that change nothing of the training: evaluations, a callback, and copies of policies."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..algorithms.base import Plan
from ..algorithms.policy import Policy
from ..checks import Array
from ..envs.base import Envs
from ..envs.masks import MASK_KEY
from ..envs.seeding import keeping_torchs_generators
from ..errors import warn
from ..fitting import saving
from ..fitting.model import core_of
from ..parallel.group import gather_json, together
from ..runs.loop import Hook, TrainingLoop
from ..runs.resuming import BEST_FILE
from ..runs.run import Run
from ..storage.files import write_npz
from ..storage.state_dicts import prefixed, under
from .evaluate import evaluate

EPISODES = 10
Callback = Callable[[dict[str, Any], Policy], Any]


@dataclass
class Evaluating(Hook):
    """Every evaluation has the same seed, so that two of them differ only by the policy.

    The best policy is among the checkpoint's ``notes``, so that its file always matches the log.
    """

    run: Run
    plan: Plan[Any]
    policy: Policy
    env: Any
    notes: dict[str, Array]

    @property
    def _every(self) -> int:
        return self.plan.run.evaluate_every or 1

    def before_run(self, loop: TrainingLoop) -> None:
        every, total = self._every, self.plan.total_steps
        if every > total and self.run.group.rank == 0:
            warn(f"evaluate_every is {every:,}, so this run of {total:,} steps has no evaluation")
        if "best_return" in self.notes:
            together(self.run.group, self._write_best)

    def on_epoch(self, loop: TrainingLoop) -> None:
        if not self._is_due(loop.epoch):
            return
        group = self.run.group
        returns = np.concatenate(gather_json(group, together(group, self._own_returns)))
        returns = returns[np.isfinite(returns)]
        mean = returns.mean() if len(returns) else math.nan
        self.run.logger.record_tabular("EvalReturn", mean)
        # Of equals, the later has had more training.
        if mean >= self.notes.get("best_return", -math.inf):
            self.notes["best_return"] = np.array(mean)
            self.notes |= prefixed("best.", self.policy.state_dict())
            together(group, self._write_best)

    def _is_due(self, iterations_done: int) -> bool:
        """A trained policy is evaluated while it waits for its critic, since it may stay the best.

        That is not done if no evaluation would follow, or the run would be scored by its start.
        """
        if iterations_done == 1 and self.plan.run.start_from is not None:
            return self._every <= self.plan.total_steps
        steps = self.plan.settings.steps
        return iterations_done * steps % self._every < steps

    def _own_returns(self) -> list[float]:
        group = self.run.group
        episodes = len(range(group.rank, EPISODES, group.size))
        if episodes == 0:
            return []
        # A simulator may take only 32 signed bits.
        seed = (self.plan.seed_of("evaluation") + group.rank * EPISODES) % 2**31
        with keeping_torchs_generators():
            return evaluate(self.policy, self.env, episodes=episodes, seed=seed).returns.tolist()

    def _write_best(self) -> None:
        out = self.run.options.out
        if out is not None and self.run.group.rank == 0:
            write_npz(out / BEST_FILE, core_of(self.policy).file_arrays(under("best.", self.notes)))


@dataclass
class Calling(Hook):
    """Rank 0 calls the user's function before the row is written."""

    run: Run
    policy: Policy
    callback: Callback | None

    def on_epoch(self, loop: TrainingLoop) -> None:
        group = self.run.group
        if group.allreduce(int(together(group, self._wants_to_end))):
            loop.max_epochs = loop.epoch  # A checkpoint would remember `stop`, and never resume.

    def _wants_to_end(self) -> bool:
        if self.callback is None or self.run.group.rank != 0:
            return False
        log = self.run.logger
        own = log.current_row
        row = dict(own)
        result = self.callback(row, self.policy)
        for key, value in row.items():
            if key not in own:
                log.record_tabular(key, value)
            elif value is not own[key]:
                warn(f"the callback changed {key}, which is logged as it was; use a new key")
        return bool(result)


@dataclass
class KeepingFinalPolicy(Hook):
    """A run that has ended and now goes on will replace its policy.npz, perhaps by a worse one."""

    run: Run
    plan: Plan[Any]
    policy: Policy

    def before_run(self, loop: TrainingLoop) -> None:
        together(self.run.group, lambda: self._keep(loop.epoch))

    def _keep(self, done: int) -> None:
        out = self.run.options.out
        if out is None or self.run.group.rank != 0 or not 0 < done < self.plan.run.iterations:
            return
        try:
            final = saving.load(out / "policy.npz")
        except (FileNotFoundError, ValueError):
            return
        # If the run has gone on since it wrote that file, the policy was kept then.
        if np.array_equal(final.get_param_values(), self.policy.get_param_values()):
            saving.save(final, out / f"policy-{done * self.plan.settings.steps}.npz")


@dataclass
class NoticingMasks(Hook):
    """Warns of masks that the first reset lacked, which a run that found none goes without."""

    envs: Envs

    def on_epoch(self, loop: TrainingLoop) -> None:
        if loop.epoch == 1 and any(mask is not None for mask in self.envs.info_masks()):
            warn(f"info has {MASK_KEY!r} after a step but not after a reset, so it is not obeyed")


def require_callback(callback: Any) -> None:
    try:
        inspect.signature(callback).bind("row", "policy")
    except TypeError:
        raise TypeError(f"callback must be a function of (row, policy), got {callback!r}") from None
    except ValueError:
        pass  # A compiled function need not show its signature.
