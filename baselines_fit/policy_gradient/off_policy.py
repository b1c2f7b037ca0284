"""SAC's iteration: rounds that each sample a few steps, fit the critic, and then move the actor."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..baselines.q_critic.critic import QCritic, haste
from ..baselines.q_critic.learner import MINIBATCH_ROWS
from ..baselines.rewards import clipped
from ..batch import Batch
from ..checks import Array
from ..fitting.fit import Fit
from ..fitting.model import core_of
from ..fitting.report import FitReport
from ..logs.episodes import record_episodes, record_explained_variance
from ..paths import spaces
from ..paths.path import Path
from ..training.run import Run
from .episode_log import EpisodeLog
from .policy import Policy
from .sac import TARGET_ENTROPY
from .sampler import Sampler
from .scoring import Ended
from .search import JUDGED_STEPS, SEARCH_ENTROPY, Search
from .starting import is_policy_held
from .vectors import VectorSampler

ROUND_STEPS = 128  # Early rounds are shorter, as their steps are replayed more.
WARM_UP_STEPS = 512  # This is the first round.


@dataclass(frozen=True)
class OffPolicy:
    run: Run
    policy: Policy
    critic: QCritic
    sampler: Sampler | VectorSampler
    episodes: EpisodeLog
    search: Search

    def iteration(self, number: int) -> None:
        settings, group, log = self.run.settings, self.run.group, self.run.logger
        started = time.perf_counter()
        steps = settings["steps"]
        log.record_tabular("TotalSteps", (number + 1) * steps)
        record_episodes(log, [], group)  # These keys come first in the log.
        episodes: list[Ended] = []
        seconds: Any = Counter()
        done = number * steps
        for size in _rounds(done, steps, least=settings["envs"] * group.size):
            begun = time.perf_counter()
            own_steps = len(range(group.rank, size, group.size))
            paths, ended = self.sampler.collect(
                own_steps, self.search if self.search.is_on else None
            )
            seconds["SampleTime"] += time.perf_counter() - begun
            episodes += ended
            remaining = 1 - done / (steps * settings["iterations"])
            seconds.update(self._learn(paths, remaining, is_policy_held(settings, done)))
            done += size

        self.episodes.record(episodes)
        record_explained_variance(log)
        for key, value in seconds.items():
            log.record_tabular(key, value)
        log.record_tabular("IterationTime", time.perf_counter() - started)

    def _learn(self, paths: list[Path], remaining: float, is_held: bool) -> dict[str, float]:
        """Return the seconds of each fit, by their keys in the log."""
        critic = core_of(self.critic)
        is_first = critic.memory.count == critic.memory.unseen
        for path in paths:
            path["actions"] = self.policy.actions.for_environment(path["actions"])
        report = self.critic.fit(paths, policy=self._next_actions, remaining=remaining)
        seconds = {f"{critic.options.name}_FitTime": report.seconds}
        if report.batches == 0:
            return seconds
        if is_first or self.search.is_on:
            memory = critic.memory
            latest = np.arange(max(memory.oldest, memory.count - JUDGED_STEPS), memory.count)
            rewards = memory.steps(latest)["rewards"]
            # A first prize is an outlier, which teaches nothing until it is found again.
            accepted = latest[(clipped(critic.state, rewards) == rewards)[:, 0]]
            self.search.judge(memory.steps(accepted), remaining, self.run.group)
        if is_held:
            return seconds
        # It takes as many steps as each of the critic's networks took.
        report = self._move_actor(report.evaluations // 2)
        return seconds | {"policy_FitTime": report.seconds}

    def _next_actions(self, observations: Any) -> tuple[Array, Array]:
        actor = core_of(self.policy)
        rows = spaces.flatten(actor.settings["env_spec"], observations, "observations")
        actions, bonus = actor.learner.draw(actor.state, rows, actor.rng)
        scale = core_of(self.critic).state["y_std"][0]
        return self.policy.actions.for_environment(actions), scale * bonus

    def _move_actor(self, steps: int) -> FitReport:
        actor, critic = core_of(self.policy), core_of(self.critic)
        fit = Fit(actor)
        memory = critic.memory
        rows = math.ceil(steps * MINIBATCH_ROWS / fit.group.size) if memory.ring.rows else 0
        drawn = memory.steps(actor.rng.permutation(memory.draw(rows, actor.rng)))
        target = SEARCH_ENTROPY if self.search.is_on else TARGET_ENTROPY
        actions: Any = self.policy.actions
        with fit.on(Batch({"observations": drawn["observations"]})):
            state = actor.learner.following(fit.state, critic.state, actions.unit > 0, target)
            state = fit.run(state, fit.good) or fit.state
        figures = {
            "Entropy": actions.width * float(state["entropy"]),
            "TargetEntropy": actions.width * target,
            "Alpha": float(np.exp(state["log_alpha"]) * critic.state["y_std"][0, 0]),
        }
        return fit.finish(state, figures)


def _rounds(done: int, steps: int, least: int) -> list[int]:
    """Split an iteration's steps, such that every environment takes a step in each round."""
    first = min(math.ceil(WARM_UP_STEPS / least) * least, steps) if done == 0 else 0
    if steps - first < least:
        return [steps]
    rest = steps - first
    count = min(math.ceil(rest * haste(done) / ROUND_STEPS), rest // least)
    edges = np.arange(count + 1) * (rest // least) // count * least
    edges[-1] = rest
    return [first] * (first > 0) + np.diff(edges).tolist()
