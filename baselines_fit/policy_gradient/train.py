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
from ..training.run import Run, RunOptions, on_workers, open_run, saved_settings
from .environments import describe_environment, make_environment
from .policy import ALGORITHMS, Policy
from .sampler import Sampler


class _Default(str):
    """An argument's default, which can be told from the same text when a caller gives it."""


DEFAULT_BASELINE = _Default("critic")


class Trained(NamedTuple):
    """What `train` returns. The log has a dict for each iteration of that call."""

    policy: Policy
    baseline: Any
    log: list[dict[str, Any]]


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
    """Train a policy on a Gymnasium environment, and return ``(policy, baseline, log)``.

    Args:
        env: A Gymnasium id, or a function that makes an environment.
        out: A directory for the log, the checkpoints, model.npz (the baseline) and policy.npz.
        algo: "trpo" or "vpg".
        iterations: How many batches to sample and learn from.
        steps: The environment steps in a batch, counted over all workers.
        baseline: "critic", "value", "mlp", "conv", "linear" or "zero"; or a function like the
            baselines' constructors.
        discount: The γ of returns and advantages.
        gae_lambda: The λ of the advantages.
        seed: The same seed and number of workers give the same run.
        workers: The processes to start, each with one environment.
        group: Ranks that are already running, such as an `MPIGroup`, in place of ``workers``.
        resume: Whether to go on with the run in ``out``. It keeps its seed and its baseline
            unless they are given, and its other settings but ``iterations`` must be the same.
        tensorboard: Whether to write the log's numbers to ``out``/tensorboard too.
        progress: Whether to show a progress bar on a terminal.

    The log that is returned has a dict for each iteration of this call.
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
        "baseline": _baseline_name(baseline),
        "iterations": checks.integer("iterations", iterations),
        "steps": checks.integer("steps", steps, size),
        "discount": checks.fraction("discount", discount),
        "gae_lambda": checks.fraction("gae_lambda", gae_lambda),
        "seed": _seed(resumed.get("seed") if seed is None else seed, group),
        "workers": size,
    }
    if out is None and (resume or tensorboard):
        raise ValueError("resume and tensorboard need out, the run's directory")
    directory = None if out is None else as_path("out", out)
    options = RunOptions(directory, settings, resume, tensorboard, progress)
    make_baseline = baseline if callable(baseline) else BASELINES[baseline]
    return on_workers(_train, workers, group, options, Portable((env, make_baseline)))


def _name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _baseline_name(baseline: Any) -> str:
    return _name(baseline) if callable(baseline) else checks.choice("baseline", baseline, BASELINES)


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
    """Run one rank's part of the training."""
    env_given, make_baseline = makers.value
    settings = options.settings
    discount = settings["discount"]
    gae_lambda = settings["gae_lambda"]
    if make_baseline is Critic:
        make_baseline = partial(Critic, discount=discount, gae_lambda=gae_lambda)
    # The models' seeds are the same on all ranks, which sample before they first fit together.
    seeds = np.random.SeedSequence(settings["seed"]).generate_state(3).tolist()
    policy_seed, baseline_seed, sampler_seed = seeds

    def build(**of_this_process: Any) -> tuple[Policy, Any]:
        policy = Policy(
            env, env.action_space, settings["algo"], seed=policy_seed, **of_this_process
        )
        baseline = make_baseline(env, seed=baseline_seed, **of_this_process)
        if isinstance(baseline, Critic):
            baseline.advantage_settings(discount, gae_lambda)  # It refuses another discount.
            if baseline.heads != 1:
                raise ValueError(f"train needs a critic with one head, got {baseline.heads}")
        return policy, baseline

    env = together(group, lambda: make_environment(env_given))
    with closing(env):
        together(group, build)  # What cannot be trained is refused before anything is written.
        if callable(env_given):  # A function's name does not say what it makes.
            described = {**settings, "environment": describe_environment(env)}
            options = replace(options, settings=described)
        with open_run(options, group) as run, announcing_errors(group):
            policy, baseline = build(group=group, logger=run.logger)
            sampler = Sampler(env, policy, np.random.default_rng([sampler_seed, group.rank]))
            iteration = partial(_iteration, run, policy, baseline, sampler)
            objects = {"policy": policy, "baseline": baseline, "sampler": sampler}
            run.execute(iteration, settings["iterations"], objects)
            run.save(model=baseline, policy=policy)
    return Trained(policy, baseline, list(run.rows))


def _iteration(run: Run, policy: Policy, baseline: Any, sampler: Sampler, number: int) -> None:
    """Sample a batch, estimate its advantages, and update the policy."""
    settings = run.options.settings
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

    policy.update(paths)
    log.record_tabular("SampleTime", sampled - started)
    log.record_tabular("IterationTime", time.perf_counter() - started)
