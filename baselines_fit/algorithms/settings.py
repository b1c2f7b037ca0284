"""The settings that every run of `train` has. An algorithm's own are in its module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import checks, limits
from ..runs.settings import names, plain_mapping, setting


def _tags(name: str, tags: Any) -> dict[str, Any]:
    return plain_mapping(
        name, dict.fromkeys(tags, True) if isinstance(tags, list | tuple) else tags
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """These are the same for all algorithms. A function is recorded by its name."""

    env_kwargs: Mapping[str, Any] = setting({}, "arguments of the environment", flag="--env-arg")
    wrappers: Sequence[str] = setting(
        (),
        "what to wrap the environment in, the innermost first; as text, MODULE:NAME or "
        "MODULE:NAME(ARGUMENTS)",
        type=Sequence[str | Callable[..., Any]],
        check=names,
        flag="--wrapper",
        metavar="MODULE:NAME",
    )
    masks: bool = setting(True, "whether to obey the environment's action masks, if it gives any")
    algo: str = setting("ppo", "the algorithm")
    baseline: str = setting("critic", "the value baseline", type=str | Callable[..., Any])
    baseline_args: Mapping[str, Any] = setting(
        {}, "arguments of the baseline", flag="--baseline-arg"
    )
    start_from: str | None = setting(
        None,
        "a run's directory or a policy, whose weights and statistics begin this run",
        type=Any,
        metavar="RUN",
    )
    demonstrations: str | None = setting(
        None,
        "episodes with their actions to learn from: paths, a rollouts file, or Minari's or D4RL's",
        type=Any,
        metavar="FILE",
    )
    privileged: Sequence[str] = setting(
        (), "a key of a Dict observation that only the critic sees", metavar="KEY"
    )
    iterations: int = setting(100, "the batches to sample and learn from", may_change=True)
    total_steps: int | None = setting(
        None,
        "the run's length in steps, in place of iterations; rounded up to whole batches",
        may_change=True,
    )
    discount: float = setting(
        0.99,
        "the returns' gamma, which PPO raises to 0.995 by default for episodes of 1,000 steps",
        check=checks.fraction,
    )
    evaluate_every: int | None = setting(
        None,
        "the steps between evaluations of the most likely actions, which keep best.npz",
        may_change=True,
    )
    log_info: Sequence[str] = setting(
        (),
        "a key of info, to log as its value at an episode's last step and as its sum",
        may_change=True,
        metavar="KEY",
    )
    tags: Mapping[str, Any] = setting(
        {},
        "more settings to record, by which runs can be grouped",
        check=_tags,
        may_change=True,
        flag="--tag",
    )
    seed: int = setting(
        None,
        "the same seed and number of workers give the same run",
        check=partial(checks.integer, minimum=0),
    )
    workers: int = setting(1, "the processes to start", check=limits.integer_up_to(limits.WORKERS))


@dataclass(frozen=True, kw_only=True)
class AlgorithmSettings:
    """Each algorithm has a subclass, with its own defaults for these and any further settings."""

    steps: int = setting(4000, "steps in a batch, over all workers")
    envs: int = setting(
        1, "each worker's environments", check=limits.integer_up_to(limits.ENVIRONMENTS)
    )
    hidden_sizes: Sequence[int] = setting(
        (64, 64), "the widths of the hidden layers, in the policy and the critic", metavar="WIDTH"
    )
