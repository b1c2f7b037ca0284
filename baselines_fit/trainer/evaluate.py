"""Runs a trained policy for whole episodes, and records a video of one."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..algorithms.policy import Policy
from ..checks import Array
from ..envs import spaces, wrapping
from ..envs.actions import actions_for, describe_actions
from ..envs.collector import Collector, adapted
from ..envs.making import Source
from ..envs.scoring import Episode
from ..envs.seeding import seeded_globals
from ..envs.wrappers import action_space_of, own_action_space
from ..errors import NonFiniteWarning, warn
from ..fitting.model import core_of
from ..randomness import resolved_seed
from ..storage.atomic import atomic_write
from ..storage.files import MARK, PathLike, as_path
from .recording import Recording
from .rules import Rule

MAX_EPISODE_STEPS = 100_000  # Without a time limit, a policy may go round in a circle for ever.
_RESET_STEPS = 2  # A vector may take a step to reset before an episode, and one after it.
MAX_VIDEO_STEPS = 2000  # The recorder keeps every frame in memory.


class Evaluation(NamedTuple):
    """What `evaluate` returns: each episode's undiscounted return, and its number of steps."""

    returns: Array
    lengths: Array


def evaluate(
    policy: Policy | Callable[[Any], Any],
    env: Any,
    *,
    episodes: int = 10,
    seed: int | None = None,
    sample: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[wrapping.Wrapper] | None = None,
    record: PathLike | None = None,
) -> Evaluation:
    """Run a policy for whole episodes, and return ``(returns, lengths)``.

    Args:
        policy: A policy from `train` or `load`, which does not change. Or any function that takes
            one observation and gives its action.
        env: A Gymnasium id, a function that makes an environment, or an environment. The last
            two may be vectors.
        episodes: How many episodes to run. One that reaches 100,000 steps is cut, with a warning.
        seed: It seeds the first reset and the sampling, so the same seed gives the same result.
        sample: Whether to draw the actions, as training does. Otherwise they are the most likely.
        env_kwargs: Keyword arguments for ``gymnasium.make``, or for the function ``env``.
        wrappers: What to wrap ``env`` in, as for `train`. With an id as ``env``, those of the
            policy's run must be passed again, or ``[]`` to go without them.
        record: A rollouts file to write the episodes to, with their actions. One that exists is
            replaced.
    """
    if not isinstance(policy, Policy) and not callable(policy):
        raise TypeError(
            "policy must be a policy from train or load, or a function of an observation, got a "
            + type(policy).__name__
        )
    file = None if record is None else as_path("record", record)
    episodes = checks.integer("episodes", episodes)
    seed = resolved_seed(seed)
    sample = checks.flag("sample", sample)
    if sample and not isinstance(policy, Policy):
        raise ValueError("sample needs a trained policy; a function draws its own actions")
    source = _source(policy, env, env_kwargs, wrappers)
    with seeded_globals([seed]), source.opened() as made:
        evaluation = _episodes(policy, made, episodes, seed, sample, file)
    if spoiled := np.count_nonzero(~np.isfinite(evaluation.returns)):
        warn(
            f"{spoiled} of {episodes} evaluated episodes had an observation or a reward that is "
            "not finite, and so has their return",
            NonFiniteWarning,
        )
    return evaluation


def _source(policy: Any, env: Any, env_kwargs: Any, wrappers: Any) -> Source:
    """A function or an environment may have its wrappers already, but an id has none."""
    source = Source(env, env_kwargs or {}, wrapping.listed(wrappers))
    trained = core_of(policy).settings["wrappers"] if isinstance(policy, Policy) else []
    if isinstance(env, str) and source.wrappers:
        wrapping.warn_of_missing(trained, source.wrappers)
    elif isinstance(env, str) and trained and wrappers is None:
        raise ValueError(
            f"the policy was trained in wrappers; {wrapping.advice(trained)}, or wrappers=[] "
            "(--no-wrappers) to go without them"
        )
    return source


def _episodes(
    policy: Any, env: Any, count: int, seed: int, sample: bool, record: Path | None = None
) -> Evaluation:
    if isinstance(policy, Policy):
        require_same_spaces(policy, env)
    # Only the first reset is seeded, within the 32 signed bits that some simulators take.
    seeds = iter([seed % 2**31])
    envs = adapted([env], lambda: next(seeds, None))
    if not isinstance(policy, Policy):
        policy = Rule(policy, actions_for(describe_actions(own_action_space(env))), envs.count)
    collector, recording = Collector(envs, policy, None), Recording(envs.space, policy)
    draw = policy.sampler(np.random.default_rng([seed, 1]) if sample else None)

    # Each environment has its share, since the first episodes to end would be the short ones.
    left = {number: len(range(number, count, envs.count)) for number in range(envs.count)[:count]}
    last_steps = dict.fromkeys(left, MAX_EPISODE_STEPS)  # Their episodes must have ended by these.
    episodes: list[Episode] = []
    step = 0
    while left:
        step += 1
        abort = [number for number in left if step >= last_steps[number]]
        if any(step > last_steps[number] + _RESET_STEPS for number in abort):
            raise ValueError(
                f"an episode had not ended after {MAX_EPISODE_STEPS:,} steps, and a vector "
                "environment's cannot be cut; give it a time limit"
            )
        row = collector.step(draw, envs.count, abort)
        if record is not None:
            recording.add(row, left)
        for number, episode in row.episodes.items():
            if number in left:
                episodes.append(episode)
                last_steps[number] = step + MAX_EPISODE_STEPS
                left[number] -= 1
                if left[number] == 0:
                    del left[number]

    if record is not None:
        recording.write(record)
    if endless := sum(each.is_aborted and math.isfinite(each.total) for each in episodes):
        warn(
            f"{endless} of {count} episodes had not ended after {MAX_EPISODE_STEPS:,} steps, and "
            "were cut; give the environment a time limit with max_episode_steps"
        )
    returns, lengths = zip(*(each[:2] for each in episodes), strict=True)
    return Evaluation(np.array(returns), np.array(lengths))


def require_same_spaces(policy: Policy, env: Any, name: str = "the policy") -> None:
    settings = core_of(policy).settings
    own = core_of(policy).learner.space
    observed = spaces.without_parts(spaces.describe(env), settings["privileged"])
    taken = [describe_actions(space(env)) for space in (own_action_space, action_space_of)]
    if json.dumps(observed) != json.dumps(own):
        problem = f"observes {own}, and the environment gives {observed}"
    elif settings["action_space"] not in taken:
        problem = (
            f"has the actions {settings['action_space']}, and the environment takes {taken[0]}"
        )
    else:
        return
    if wrappers := settings["wrappers"]:
        problem += f"; for the wrappers that it was trained in, {wrapping.advice(wrappers)}"
    raise ValueError(f"{name} {problem}")


def record_video(
    policy: Policy,
    env: str,
    file: Path,
    *,
    seed: int,
    sample: bool,
    env_kwargs: Mapping[str, Any],
    wrappers: Sequence[str] | None,
) -> None:
    """Write an MP4 of the first episode that `evaluate` runs with these arguments."""
    import gymnasium

    if file.suffix.lower() != ".mp4":
        raise ValueError(f"the video's name must end in .mp4, got {file}")
    drawing = {**env_kwargs, "render_mode": "rgb_array"}
    with seeded_globals([seed]), tempfile.TemporaryDirectory() as folder:
        with _source(policy, env, drawing, wrappers).opened() as made:
            if "rgb_array" not in made.metadata.get("render_modes", ()):
                raise ValueError(f"{env} cannot draw itself: it has no render mode rgb_array")
            try:
                # The recorder warns of a folder that exists.
                recorder = gymnasium.wrappers.RecordVideo(
                    made, str(Path(folder, "video")), lambda episode: episode == 0
                )
                with closing(gymnasium.wrappers.TimeLimit(recorder, MAX_VIDEO_STEPS)) as limited:
                    _episodes(policy, limited, 1, seed, sample)
            except gymnasium.error.DependencyNotInstalled as error:
                raise ValueError(
                    f'a video needs the extra: pip install ".[video]" in a clone ({error})'
                ) from None
        (video,) = Path(folder, "video").glob("*.mp4")
        with video.open("rb") as source, atomic_write(file) as target:
            shutil.copyfileobj(source, target)
            # Players skip a box of this type.
            target.write((8 + len(MARK)).to_bytes(4) + b"free" + MARK.encode())
