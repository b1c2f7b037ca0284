"""The trainer: any of the algorithms, on any Gymnasium environment and with any baseline."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..baselines.names import BASELINES
from ..parallel.group import ALONE, Group, together
from ..parallel.portable import Portable
from ..storage.files import PathLike, as_path
from ..training.resuming import resumed_settings
from ..training.run import RunOptions, on_workers, open_run
from . import on_policy
from .environments import describe_environment, opened_environments, try_arguments
from .loading import CheckpointedPolicy
from .models import fitted_to, models_for
from .off_policy import OffPolicy
from .policy import Policy
from .sampler import Sampler
from .search import Search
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
        settings = together(group, lambda: fitted_to(envs[0], settings, make_baseline, std_given))
        if callable(env):  # A function's name does not say what it makes.
            settings["environment"] = describe_environment(envs[0])

        run = stack.enter_context(open_run(replace(options, settings=settings), group))
        policy, baseline = models_for(
            envs[0], settings, make_baseline, model_seeds, group=group, logger=run.logger
        )
        sampler = Sampler(envs, policy, np.random.default_rng([sampler_seed, group.rank]))
        objects = {"policy": CheckpointedPolicy(policy), "baseline": baseline, "sampler": sampler}
        iteration: Callable[[int], None] = partial(
            on_policy.iteration, run, policy, baseline, sampler
        )
        if settings["algo"] == "sac":
            rng = np.random.default_rng([sampler_seed, group.rank, 1])
            objects["search"] = search = Search((len(envs), policy.actions.width), rng)
            iteration = OffPolicy(run, policy, baseline, sampler, search).iteration
        run.execute(iteration, settings["iterations"], objects)
        run.save(model=baseline, policy=policy)
    return Trained(policy, baseline, list(run.rows))
