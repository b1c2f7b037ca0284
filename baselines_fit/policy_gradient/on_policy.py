"""The iteration of the algorithms that learn from advantages."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..baselines.critic.critic import Critic
from ..baselines.rewards import clipped
from ..baselines.value import ValueBaseline
from ..fitting.model import core_of
from ..logs.episodes import record_explained_variance
from ..paths.advantages import add_advantages
from ..paths.path import Path
from ..training.run import Run
from .episode_log import EpisodeLog
from .policy import Policy
from .sampler import Sampler
from .starting import is_policy_held
from .vectors import VectorSampler


@dataclass(frozen=True)
class OnPolicy:
    run: Run
    policy: Policy
    baseline: Any
    sampler: Sampler | VectorSampler
    episodes: EpisodeLog

    def iteration(self, number: int) -> None:
        """Sample a batch, estimate its advantages, and update the policy."""
        settings, group, log = self.run.settings, self.run.group, self.run.logger
        started = time.perf_counter()
        own_steps = len(range(group.rank, settings["steps"], group.size))
        paths, ended = self.sampler.collect(own_steps)
        sampled = time.perf_counter()
        log.record_tabular("TotalSteps", (number + 1) * settings["steps"])
        self.episodes.record(ended)

        self._fit_baseline(paths)
        record_explained_variance(log)
        if not is_policy_held(settings, number * settings["steps"]):
            remaining = 1 - number / settings["iterations"]
            self.policy.update(paths, remaining, self._are_rewards_accepted(paths))
        log.record_tabular("SampleTime", sampled - started)
        log.record_tabular("IterationTime", time.perf_counter() - started)

    def _are_rewards_accepted(self, paths: list[Path]) -> bool:
        """Whether the baseline looks for outliers among the rewards, and has found none here."""
        if not isinstance(self.baseline, Critic | ValueBaseline):
            return False
        rewards = np.concatenate([[], *(path["rewards"][path["valid"]] for path in paths)])[:, None]
        outliers = clipped(core_of(self.baseline).state, rewards) != rewards
        return not self.run.group.allreduce(np.count_nonzero(outliers))

    def _fit_baseline(self, paths: list[Path]) -> None:
        """A critic learns from the rewards, and the others from returns that they help to make."""
        baseline, settings = self.baseline, self.run.settings
        if not isinstance(baseline, Critic):
            add_advantages(paths, baseline, settings["discount"], settings["gae_lambda"])
            baseline.fit(paths)
            return
        # The critic remembers an action in any form, so a mask can go with it.
        actions = [path["actions"] for path in paths]
        for path in paths if self.policy.takes_masks else ():
            path["actions"] = (path["actions"], path["masks"])
        baseline.fit(paths, log_prob=self.policy.log_prob)
        add_advantages(paths, baseline, settings["discount"], settings["gae_lambda"])
        for path, own in zip(paths, actions, strict=True):
            path["actions"] = own
