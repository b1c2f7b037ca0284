"""The iteration of the algorithms that learn from advantages."""

import time
from typing import Any

from ..baselines.critic.critic import Critic
from ..logs.episodes import record_episodes, record_explained_variance
from ..paths.advantages import add_advantages
from ..training.run import Run
from .policy import Policy
from .sampler import Sampler


def iteration(run: Run, policy: Policy, baseline: Any, sampler: Sampler, number: int) -> None:
    """Sample a batch, estimate its advantages, and update the policy."""
    settings = run.settings
    group = run.group
    log = run.logger

    started = time.perf_counter()
    own_steps = len(range(group.rank, settings["steps"], group.size))
    paths, episodes = sampler.collect(own_steps)
    sampled = time.perf_counter()
    log.record_tabular("TotalSteps", (number + 1) * settings["steps"])
    record_episodes(log, episodes, group)

    # A critic learns from the rewards, and the others from the returns that they helped to make.
    if isinstance(baseline, Critic):
        baseline.fit(paths, log_prob=policy.log_prob)
        add_advantages(paths, baseline, settings["discount"], settings["gae_lambda"])
    else:
        add_advantages(paths, baseline, settings["discount"], settings["gae_lambda"])
        baseline.fit(paths)
    record_explained_variance(log)

    policy.update(paths, remaining=1 - number / settings["iterations"])
    log.record_tabular("SampleTime", sampled - started)
    log.record_tabular("IterationTime", time.perf_counter() - started)
