"""The trainer: any of the algorithms, on any Gymnasium environment and with any baseline."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..baselines.critic.critic import Critic
from ..baselines.names import BASELINES
from ..fitting.model import core_of
from ..logs.episodes import record_episodes, record_explained_variance
from ..networks.towers import is_image
from ..parallel.group import ALONE, Group, together
from ..parallel.portable import Portable
from ..paths.advantages import add_advantages
from ..paths.spaces import describe
from ..storage.files import PathLike, as_path
from ..training.resuming import resumed_settings
from ..training.run import Run, RunOptions, on_workers, open_run
from .actions import CategoricalActions, action_space_of, describe_actions, is_wide, open_parts
from .algorithms import POLICY_SETTINGS
from .environments import describe_environment, opened_environments, try_arguments
from .loading import CheckpointedPolicy
from .policy import Policy
from .sampler import Sampler
from .seeding import seeded_globals
from .settings import is_std_chosen, run_settings, showing_keywords


class Trained(NamedTuple):
    """What `train` returns. The log has a dict for each iteration of that call."""

    policy: Policy
    baseline: Any
    log: list[dict[str, Any]]


@showing_keywords
def train(
    env: str | Callable[..., Any],
    out: PathLike | None = None,
    *,
    group: Group | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Trained:
    """Train a policy on a Gymnasium environment, and return ``(policy, baseline, log)``.

    A setting that is None is that of the run which is resumed, or else the default. Giving one
    that the algorithm lacks is an error. ``baseline`` is "critic", "value", "mlp", "conv", "linear"
    or "zero", or a function like the baselines' constructors. A list of names as ``tags`` stands
    for settings that are True. The log has a dict for each iteration of this call.

    Args:
        env: A Gymnasium id, or a function that makes a new environment at each call.
        out: A directory for the log, the checkpoints, model.npz (the baseline) and policy.npz.
        group: Ranks that are already running, such as an `MPIGroup`, in place of ``workers``.
        resume: Whether to go on with the run in ``out``. Only its length and its tags may change.
        tensorboard: Whether to write the log's numbers to ``out``/tensorboard too.
        progress: Whether to show a progress bar on a terminal.
    """
    directory = None if out is None else as_path("out", out)
    if directory is None and (resume or tensorboard):
        raise ValueError("resume and tensorboard need out, the run's directory")
    saved = resumed_settings(directory, group or ALONE) if directory and resume else {}
    recorded = run_settings(env, settings, saved, group)
    options = RunOptions(directory, recorded, resume, tensorboard, progress)
    baseline = settings.get("baseline")
    makers = Portable((env, baseline if callable(baseline) else BASELINES[recorded["baseline"]]))
    return on_workers(_train, group, options, makers, is_std_chosen(settings, saved))


def _train(group: Group, options: RunOptions, makers: Portable, std_given: bool) -> Trained:
    """Run one rank's part of the training."""
    env, make_baseline = makers.value
    settings = dict(options.settings)
    # The models' seeds are the same on all ranks, which sample before they first fit together.
    *model_seeds, sampler_seed = np.random.SeedSequence(settings["seed"]).generate_state(3).tolist()

    with ExitStack() as stack:
        stack.enter_context(seeded_globals([sampler_seed, group.rank]))
        opening = opened_environments(env, settings["envs"], settings["env_kwargs"])
        envs = together(group, lambda: stack.enter_context(opening))
        # What cannot be trained is refused before anything is written.
        together(group, lambda: try_arguments(env, settings["env_kwargs"]))
        settings = together(group, lambda: _fitted_to(envs[0], settings, make_baseline, std_given))
        if callable(env):  # A function's name does not say what it makes.
            settings["environment"] = describe_environment(envs[0])

        run = stack.enter_context(open_run(replace(options, settings=settings), group))
        policy, baseline = _models(
            envs[0], settings, make_baseline, model_seeds, group=group, logger=run.logger
        )
        sampler = Sampler(envs, policy, np.random.default_rng([sampler_seed, group.rank]))
        objects = {"policy": CheckpointedPolicy(policy), "baseline": baseline, "sampler": sampler}
        iteration = partial(_iteration, run, policy, baseline, sampler)
        run.execute(iteration, settings["iterations"], objects)
        run.save(model=baseline, policy=policy)
    return Trained(policy, baseline, list(run.rows))


def trainable_settings(settings: Mapping[str, Any], std_given: bool) -> dict[str, Any]:
    """Return a run's settings as it will record them, or raise if it could not be trained.

    They must name the environment and the baseline.
    """
    try_arguments(settings["env"], settings["env_kwargs"])
    with opened_environments(settings["env"], 1, settings["env_kwargs"]) as (env,):
        return _fitted_to(env, settings, BASELINES[settings["baseline"]], std_given)


def _fitted_to(
    env: Any, settings: Mapping[str, Any], make_baseline: Callable[..., Any], std_given: bool
) -> dict[str, Any]:
    """Build the models on trial, and return the settings that apply to this environment."""
    has_images = is_image(describe(env).get("box", ()))
    settings = {
        **settings,
        "convolutions": settings["convolutions"] and has_images,
        "wide_actions": settings["wide_actions"] and is_wide(describe_actions(env.action_space)),
    }
    space = action_space_of(env)
    is_open = settings["wide_actions"] and open_parts(space.low, space.high).any()
    if is_open and not std_given:
        raise ValueError(
            f"the actions {space} lack a bound, so their scale is unknown; give the space finite "
            "bounds, or set init_std (--init-std) to the size of a typical action"
        )
    policy, _ = _models(env, settings, make_baseline, [0, 0])
    if is_open:
        return settings
    if not isinstance(policy.actions, CategoricalActions):
        return {**settings, "init_std": core_of(policy).settings["init_std"]}
    if std_given:
        raise ValueError(f"init_std needs actions in a Box, got {env.action_space}")
    return {**settings, "init_std": None}


def _models(
    env: Any,
    settings: Mapping[str, Any],
    make_baseline: Callable[..., Any],
    seeds: list[int],
    **of_this_process: Any,
) -> tuple[Policy, Any]:
    policy_seed, baseline_seed = seeds
    own = {name: settings[name] for name in (*POLICY_SETTINGS, "convolutions")}
    space = env.action_space
    if settings["wide_actions"]:
        space = action_space_of(env)
        own["open_unit"] = 1.0
        if open_parts(space.low, space.high).any():
            own |= {"open_unit": own["init_std"], "init_std": 1.0}
    policy = Policy(env, space, settings["algo"], **own, seed=policy_seed, **of_this_process)
    discount = settings["discount"]
    gae_lambda = settings["gae_lambda"]
    if make_baseline is Critic:
        make_baseline = partial(Critic, discount=discount, gae_lambda=gae_lambda)
    baseline = make_baseline(env, seed=baseline_seed, **of_this_process)
    if isinstance(baseline, Critic):
        baseline.advantage_settings(discount, gae_lambda)  # It refuses another discount.
        if baseline.heads != 1:
            raise ValueError(f"train needs a critic with one head, got {baseline.heads}")
    return policy, baseline


def _iteration(run: Run, policy: Policy, baseline: Any, sampler: Sampler, number: int) -> None:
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
