"""TRPO and vanilla policy gradient, on any Gymnasium environment and with any baseline."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..baselines.critic.critic import Critic
from ..baselines.names import BASELINES
from ..logs.episodes import record_episodes, record_explained_variance
from ..parallel.group import ALONE, Group, announcing_errors, gather_json, together
from ..parallel.portable import Portable
from ..paths.advantages import add_advantages
from ..randomness import resolved_seed
from ..storage.files import PathLike, as_path
from ..training.run import RunOptions, on_workers, open_run, saved_settings
from .environments import describe_environment, make_environment
from .policy import ALGORITHMS, Policy
from .sampler import Sampler


class _Default(str):
    """An argument's default, which can be told from the same text when a caller gives it."""


DEFAULT_BASELINE = _Default("critic")


class Trained(NamedTuple):
    policy: Policy
    baseline: Any
    log: list[dict[str, Any]]  # A row for each iteration of this call.


def train(
    env: str | Callable[[], Any],
    out: PathLike | None = None,
    *,
    algo: str = "trpo",
    iterations: int = 100,
    steps: int = 4000,
    baseline: str | Callable[..., Any] = DEFAULT_BASELINE,
    discount: float = 0.99,
    gae_lambda: float = 0.95,
    seed: int | None = None,
    workers: int = 1,
    group: Group | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    progress: bool = False,
) -> Trained:
    """Train a policy for ``iterations`` of ``steps`` each, counted over all workers.

    ``baseline`` is a name, or a function like the baselines' constructors. With ``out``, the log,
    checkpoints, the baseline (model.npz) and the policy (policy.npz) go there. A resumed run keeps
    its seed and its baseline, unless they are given.
    """
    resumed = _resumed_settings(out) if resume else {}
    if baseline is DEFAULT_BASELINE:
        # Only rank 0 is sure to see the run's directory.
        baseline = gather_json(group or ALONE, _default_baseline(resumed))[0]
    size = checks.integer("workers", workers) if group is None else group.size
    settings = {
        "command": "train",
        "env": _name(env),
        "algo": checks.choice("algo", algo, ALGORITHMS),
        "baseline": _name(baseline)
        if callable(baseline)
        else checks.choice("baseline", baseline, BASELINES),
        "iterations": checks.integer("iterations", iterations),
        "steps": checks.integer("steps", steps, size),
        "discount": checks.fraction("discount", discount),
        "gae_lambda": checks.fraction("gae_lambda", gae_lambda),
        "seed": _seed(resumed.get("seed") if seed is None else seed, group),
        "workers": size,
    }
    if out is None and (resume or tensorboard):
        raise ValueError("resume and tensorboard need out, the run's directory")
    options = RunOptions(
        None if out is None else as_path("out", out), settings, resume, tensorboard, progress
    )
    make_baseline = baseline if callable(baseline) else BASELINES[baseline]
    return on_workers(_train, workers, group, options, Portable((env, make_baseline)))


def _name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _resumed_settings(out: PathLike | None) -> dict[str, Any]:
    if out is None or not (as_path("out", out) / "variant.json").exists():
        return {}
    return saved_settings(as_path("out", out))


def _default_baseline(resumed: dict[str, Any]) -> str:
    """A run whose baseline was a function is refused later, when its settings are compared."""
    name = str(resumed.get("baseline"))
    return name if name in BASELINES else DEFAULT_BASELINE


def _seed(seed: int | None, group: Group | None) -> int:
    return int(gather_json(group or ALONE, resolved_seed(seed))[0])


def _train(group: Group, options: RunOptions, makers: Portable) -> Trained:
    env_given, make_baseline = makers.value
    settings = options.settings
    discount, gae_lambda = settings["discount"], settings["gae_lambda"]
    if make_baseline is Critic:
        make_baseline = partial(Critic, discount=discount, gae_lambda=gae_lambda)
    # The models' seeds are the same on all ranks, which sample before they first fit together.
    seeds = np.random.SeedSequence(settings["seed"]).generate_state(3).tolist()

    def build(**surroundings: Any) -> tuple[Policy, Any]:
        policy = Policy(env, env.action_space, settings["algo"], seed=seeds[0], **surroundings)
        baseline = make_baseline(env, seed=seeds[1], **surroundings)
        if isinstance(baseline, Critic):
            baseline.advantage_settings(discount, gae_lambda)  # It refuses another discount.
            if baseline.heads != 1:
                raise ValueError(f"train needs a critic with one head, got {baseline.heads}")
        return policy, baseline

    with closing(env := together(group, lambda: make_environment(env_given))):
        together(group, build)  # What cannot be trained is refused before anything is written.
        if callable(env_given):  # A function's name does not say what it makes.
            described = {**settings, "environment": describe_environment(env)}
            options = replace(options, settings=described)
        with open_run(options, group) as run, announcing_errors(group):
            (policy, baseline), log = build(group=group, logger=run.logger), run.logger
            sampler = Sampler(env, policy, np.random.default_rng([seeds[2], group.rank]))
            share = len(range(group.rank, settings["steps"], group.size))

            def iteration(number: int) -> None:
                started = time.perf_counter()
                paths, episodes = sampler.collect(share)
                sampled = time.perf_counter()
                log.record_tabular("TotalSteps", (number + 1) * settings["steps"])
                record_episodes(log, episodes, group)
                if isinstance(baseline, Critic):
                    baseline.fit(paths, log_prob=policy.log_prob)
                    add_advantages(paths, baseline, discount, gae_lambda)
                else:
                    add_advantages(paths, baseline, discount, gae_lambda)
                    baseline.fit(paths)
                record_explained_variance(log)
                policy.update(paths)
                log.record_tabular("SampleTime", sampled - started)
                log.record_tabular("IterationTime", time.perf_counter() - started)

            objects = {"policy": policy, "baseline": baseline, "sampler": sampler}
            run.execute(iteration, settings["iterations"], objects)
            run.save(model=baseline, policy=policy)
    return Trained(policy, baseline, list(run.rows))
