"""The trainer: any of the algorithms, on any Gymnasium environment and with any baseline."""

import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..algorithms.base import Algorithm, Plan
from ..algorithms.off_policy import OffPolicy
from ..algorithms.policy import Policy
from ..envs.collector import adapted
from ..envs.making import are_separate, describe_environment, require_one_agent
from ..envs.seeding import keeping_torchs_generators, seeded_globals
from ..envs.wrappers import is_vector
from ..logs.episodes import record_episodes, record_explained_variance
from ..parallel.group import ALONE, Group, gather_json, together
from ..parallel.launch import Portable
from ..runs.checkpoints import steps_in
from ..runs.loop import Hook
from ..runs.resuming import resumed_settings
from ..runs.run import Run, RunOptions, on_workers, open_run
from ..storage.files import PathLike, as_path
from .callbacks import (
    Callback,
    Calling,
    Evaluating,
    KeepingFinalPolicy,
    NoticingMasks,
    require_callback,
)
from .demonstrations import KEPT_FILE, keep_copy
from .episode_log import EpisodeLog
from .inherited_steps import Past, inherit_steps, refusal_of
from .loading import CheckpointedPolicy
from .settings import MAY_CHANGE, planned, recorded, showing_keywords
from .validation import started, validated
from .warm_start import past_of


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
    checkpoint_every: int | None = None,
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
        checkpoint_every: The iterations between checkpoints. By default there are as many as take
            a hundredth of the time.
        tensorboard: Whether to write the log's numbers to ``out``/tensorboard too.
        progress: Whether to show a bar on a terminal, or else a line every few seconds.
    """
    directory = None if out is None else as_path("out", out)
    every = checks.optional_integer("checkpoint_every", checkpoint_every)
    if directory is None and (resume or tensorboard or every):
        raise ValueError("resume, checkpoint_every and tensorboard need out, the run's directory")
    if callback is not None:
        require_callback(callback)
    saved = resumed_settings(directory, group or ALONE) if directory and resume else {}
    has_checkpoint = bool(directory and saved and steps_in(directory / "checkpoints"))
    has_begun = gather_json(group or ALONE, has_checkpoint)[0]
    plan = planned(env, settings, saved, group, has_begun, directory)
    _refuse_unusable_instance(plan, starts_workers=group is None)
    reporting = tensorboard, progress, every
    options = RunOptions(directory, recorded(plan), MAY_CHANGE, resume, *reporting)
    start = settings.get("start_from") or plan.run.start_from
    past = None if plan.trained is None else past_of(start, plan.trained)
    return on_workers(_train, group, options, Portable((plan, callback, past)))


def _refuse_unusable_instance(plan: Plan[Any], starts_workers: bool) -> None:
    env = plan.source.env
    if not plan.source.is_made:
        return
    require_one_agent(env)
    if not is_vector(env):
        raise TypeError(
            "env must be a Gymnasium id, a vector environment, or a function that makes an "
            f"environment, got {env!r}"
        )
    if starts_workers and plan.run.workers > 1:
        raise ValueError("each worker needs its own environments; pass a function that makes them")
    if plan.run.evaluate_every is not None:
        raise ValueError(
            "evaluate_every needs an environment of its own; pass a function that makes the vector"
        )


def _train(group: Group, options: RunOptions, code: Portable) -> Trained:
    """Run one rank's part of the training."""
    plan, callback, past = code.value
    source, entropy = plan.source, [plan.seed_of("collector"), group.rank]
    with ExitStack() as stack:
        if group.rank != 0:  # Rank 0 gives Gymnasium's warnings too, which begin with a colour.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "\x1b")

        # What cannot be trained is refused before anything is written.
        stack.enter_context(seeded_globals(entropy))
        made = together(group, lambda: stack.enter_context(source.opened_many(plan.settings.envs)))
        together(group, source.try_arguments)
        # A function's name does not say what it makes.
        described = (
            {} if isinstance(source.env, str) else {"environment": describe_environment(made[0])}
        )
        past = past if group.rank == 0 else None
        refusal = together(group, lambda: refusal_of(past, recorded(plan) | described, made[0]))
        past = None if refusal else past
        plan = replace(plan, inherited_steps=sum(past.counts) if past else 0)
        rng = np.random.default_rng(entropy)
        summed = plan.run.log_info
        envs = together(group, lambda: adapted(made, lambda: int(rng.integers(2**31)), summed))
        plan = together(group, lambda: validated(plan, envs))
        spare = together(group, lambda: _spare(plan, made[0], stack))

        run = stack.enter_context(
            open_run(replace(options, settings=recorded(plan) | described), group)
        )
        algorithm = started(plan, envs, rng, group=group, logger=run.logger)
        if plan.trained is not None and isinstance(algorithm, OffPolicy):
            _inherit(run, algorithm, past, refusal)
        if plan.demonstrations is not None:
            together(group, lambda: _demonstrate(run, algorithm))
        _execute(run, algorithm, spare, callback)
    return Trained(algorithm.policy, algorithm.baseline, list(run.rows))


def _inherit(run: Run, algorithm: OffPolicy, past: Past | None, refusal: str | None) -> None:
    steps = inherit_steps(algorithm, past)
    if run.options.out is not None:
        reason = f", since {refusal}" if refusal else ""
        run.logger.log(f"The critic begins with {steps:,} steps of start_from{reason}")


def _demonstrate(run: Run, algorithm: Algorithm[Any]) -> None:
    shown, out = algorithm.plan.demonstrations, run.options.out
    algorithm.learn_from(shown)
    if out is not None and run.group.rank == 0 and algorithm.replays_demonstrations:
        is_kept = (out / KEPT_FILE).exists() and steps_in(out / "checkpoints")
        if not is_kept:
            keep_copy(out / KEPT_FILE, shown)


def _execute(run: Run, algorithm: Algorithm[Any], spare: Any, callback: Callback | None) -> None:
    """Take the iterations, each with its row of the log, and save the models."""
    plan, policy, log = algorithm.plan, algorithm.policy, run.logger
    checkpointed = CheckpointedPolicy(policy)
    episode_log = EpisodeLog(run, plan.run.log_info, checkpointed.notes)

    def iteration(number: int) -> None:
        begun = time.perf_counter()
        log.record_tabular("TotalSteps", (number + 1) * plan.settings.steps)
        record_episodes(log, [], ALONE)  # These keys come first in the log.
        episode_log.record(algorithm.iteration(number))
        record_explained_variance(log)
        for key, seconds in algorithm.seconds.items():
            log.record_tabular(key, seconds)
        algorithm.seconds.clear()
        log.record_tabular("IterationTime", time.perf_counter() - begun)

    hooks: list[Hook] = [Calling(run, policy, callback), KeepingFinalPolicy(run, plan, policy)]
    if spare is not None:
        hooks.insert(0, Evaluating(run, plan, policy, spare, checkpointed.notes))
    if policy.actions.sizes and not (plan.run.masks or plan.is_chosen("masks")):
        hooks.append(NoticingMasks(algorithm.collector.envs))
    objects = {"policy": checkpointed, **algorithm.checkpointed()}
    run.execute(iteration, plan.run.iterations, objects, hooks)
    run.save(model=algorithm.baseline, policy=policy)


def _spare(plan: Plan[Any], env: Any, stack: ExitStack) -> Any:
    """Open any environment for evaluations, which draws nothing from the training's chance."""
    if plan.run.evaluate_every is None:
        return None
    with seeded_globals([plan.seed_of("evaluation")]), keeping_torchs_generators():
        spare = stack.enter_context(plan.source.opened())
    if not are_separate([env, spare]):
        raise ValueError(
            "evaluate_every needs an environment of its own, and env gave the same one"
        )
    return spare
