"""The trainer: any of the algorithms, on any Gymnasium environment and with any baseline."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..baselines.names import BASELINES
from ..fitting.model import core_of
from ..parallel.group import ALONE, Group, gather_json, together
from ..parallel.portable import Portable
from ..paths.wrappers import is_vector
from ..storage.files import PathLike, as_path
from ..training.checkpoints import steps_in
from ..training.loop import Hook
from ..training.resuming import resumed_settings
from ..training.run import RunOptions, on_workers, open_run
from . import wrapping
from .environments import Source, are_separate, describe_environment
from .episode_log import EpisodeLog
from .loading import CheckpointedPolicy
from .models import Recipe, models_for
from .off_policy import OffPolicy
from .on_policy import OnPolicy
from .policy import Policy
from .search import Search
from .seeding import keeping_torchs_generators, seeded_globals
from .settings import chosen_names, run_settings, showing_keywords
from .starting import inherited_settings, trained_policy
from .suiting import sampler_for, suited
from .watching import Callback, Calling, Evaluating, NoticingMasks, require_callback


class Trained(NamedTuple):
    """What `train` returns. The log has a dict for each iteration of that call."""

    policy: Policy
    baseline: Any
    log: list[dict[str, Any]]


@showing_keywords
def train(
    env: Any,
    out: PathLike | None = None,
    *,
    callback: Callback | None = None,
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
        env: A Gymnasium id, a vector environment, or a function that makes a new environment or
            vector at each call.
        out: A directory for the log, the checkpoints, model.npz (the baseline) and policy.npz.
        callback: It gets ``(row, policy)`` after each iteration. Keys that it adds to the row are
            logged, and a true result ends the run, which may then be resumed.
        group: Ranks that are already running, such as an `MPIGroup`, in place of ``workers``.
        resume: Whether to go on with the run in ``out``. Only its length and what it logs may
            change.
        tensorboard: Whether to write the log's numbers to ``out``/tensorboard too.
        progress: Whether to show a progress bar on a terminal.
    """
    directory = None if out is None else as_path("out", out)
    if directory is None and (resume or tensorboard):
        raise ValueError("resume and tensorboard need out, the run's directory")
    if callback is not None:
        require_callback(callback)
    saved = resumed_settings(directory, group or ALONE) if directory and resume else {}
    has_checkpoint = bool(directory and saved and steps_in(directory / "checkpoints"))
    begun = gather_json(group or ALONE, has_checkpoint)[0]
    recipe, recorded = planned(env, settings, saved, group, begun)
    _refuse_unusable_instance(recipe.source, recorded, starts_workers=group is None)
    options = RunOptions(directory, recorded, resume, tensorboard, progress)
    return on_workers(_train, group, options, Portable((recipe, callback)))


def planned(
    env: Any,
    given: Mapping[str, Any],
    saved: Mapping[str, Any],
    group: Group | None = None,
    begun: bool = False,
) -> tuple[Recipe, dict[str, Any]]:
    """Return what a run is made from, and its settings before they meet the environment.

    A run that has ``begun`` no longer needs the policy that it started from, which may be gone.
    """
    start = saved.get("start_from") if given.get("start_from") is None else given["start_from"]
    trained = None if begun else trained_policy(start, group or ALONE)
    earlier = saved or inherited_settings(trained)
    settings = run_settings(env, given, earlier, group)
    source = Source(env, settings["env_kwargs"], wrapping.listed(given.get("wrappers")))
    baseline = given.get("baseline")
    make_baseline = baseline if callable(baseline) else BASELINES[settings["baseline"]]
    if trained is not None and isinstance(env, str):
        wrapping.warn_of_missing(core_of(trained).settings["wrappers"], source.wrappers)
    return Recipe(source, make_baseline, chosen_names(given, earlier), trained), settings


def _refuse_unusable_instance(
    source: Source, settings: Mapping[str, Any], starts_workers: bool
) -> None:
    if not source.is_made:
        return
    if not is_vector(source.env):
        raise TypeError(
            "env must be a Gymnasium id, a vector environment, or a function that makes an "
            f"environment, got {source.env!r}"
        )
    if starts_workers and settings["workers"] > 1:
        raise ValueError("each worker needs its own environments; pass a function that makes them")
    if settings["evaluate_every"] is not None:
        raise ValueError(
            "evaluate_every needs an environment of its own; pass a function that makes the vector"
        )


def _train(group: Group, options: RunOptions, code: Portable) -> Trained:
    """Run one rank's part of the training."""
    recipe, callback = code.value
    source, settings = recipe.source, dict(options.settings)
    # The models' seeds are the same on all ranks, which sample before they first fit together.
    seeds = np.random.SeedSequence(settings["seed"]).generate_state(4).tolist()
    *model_seeds, sampler_seed, evaluation_seed = seeds

    with ExitStack() as stack:
        if group.rank != 0:  # Rank 0 gives Gymnasium's warnings too, which begin with a colour.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "\x1b")
        # What cannot be trained is refused before anything is written.
        stack.enter_context(seeded_globals([sampler_seed, group.rank]))
        envs = together(group, lambda: stack.enter_context(source.opened_many(settings["envs"])))
        together(group, source.try_arguments)
        if not isinstance(source.env, str):  # A function's name does not say what it makes.
            settings["environment"] = describe_environment(envs[0])
        rng = np.random.default_rng([sampler_seed, group.rank])
        sampler = together(group, lambda: sampler_for(envs, rng))
        settings = together(group, lambda: suited(recipe, settings, envs[0], sampler))
        if settings["evaluate_every"] is not None:
            spare = together(group, lambda: _spare(source, envs, evaluation_seed, stack))

        run = stack.enter_context(open_run(replace(options, settings=settings), group))
        of_this_process = {"group": group, "logger": run.logger}
        policy, baseline = models_for(recipe, settings, envs[0], model_seeds, **of_this_process)
        sampler.policy = policy
        checkpointed = CheckpointedPolicy(policy)
        objects: dict[str, Any] = {"policy": checkpointed, "baseline": baseline, "sampler": sampler}
        parts = run, policy, baseline, sampler, EpisodeLog(run, checkpointed.notes)
        iteration = OnPolicy(*parts).iteration
        if settings["algo"] == "sac":
            rng = np.random.default_rng([sampler_seed, group.rank, 1])
            objects["search"] = search = Search((settings["envs"], policy.actions.width), rng)
            iteration = OffPolicy(*parts, search).iteration
        hooks: list[Hook] = [Calling(run, policy, callback)]
        if settings["evaluate_every"] is not None:
            hooks.insert(0, Evaluating(run, policy, spare, evaluation_seed, checkpointed.notes))
        if not (sampler.has_masks or "masks" in recipe.chosen):
            hooks.append(NoticingMasks(sampler))
        run.execute(iteration, settings["iterations"], objects, hooks)
        run.save(model=baseline, policy=policy)
    return Trained(policy, baseline, list(run.rows))


def _spare(source: Source, envs: list[Any], seed: int, stack: ExitStack) -> Any:
    """Open the environment of the evaluations, which draws nothing from the training's chance."""
    with seeded_globals([seed]), keeping_torchs_generators():
        spare = stack.enter_context(source.opened())
    if not are_separate([envs[0], spare]):
        raise ValueError(
            "evaluate_every needs an environment of its own, and env gave the same one"
        )
    return spare
