"""Runs a trained policy for whole episodes, and records a video of one."""

import json
import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import NonFiniteWarning, warn
from ..fitting.model import core_of
from ..paths import spaces
from ..paths.wrappers import action_space_of, is_vector, own_action_space
from ..randomness import resolved_seed
from ..storage.atomic import atomic_write
from ..storage.files import MARK
from . import wrapping
from .actions import describe_actions
from .environments import Source
from .masks import checked_masks, mask_method, mask_of
from .policy import Draw, Policy, require_policy
from .scoring import Scorekeeper, reward_of
from .seeding import seed_spaces, seeded_globals
from .vectors import VectorEpisodes

MAX_EPISODE_STEPS = 100_000  # Without a time limit, a policy may go round in a circle for ever.
MAX_VIDEO_STEPS = 2000  # The recorder keeps every frame in memory.

Score = tuple[float, int]  # An episode's return and length.


class Evaluation(NamedTuple):
    """What `evaluate` returns: each episode's undiscounted return, and its number of steps."""

    returns: Array
    lengths: Array


def evaluate(
    policy: Policy,
    env: Any,
    *,
    episodes: int = 10,
    seed: int | None = None,
    sample: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[wrapping.Wrapper] | None = None,
) -> Evaluation:
    """Run a policy for whole episodes, and return ``(returns, lengths)``.

    Args:
        policy: A policy from `train` or `load`. It does not change.
        env: A Gymnasium id, a function that makes an environment, or an environment. The last
            two may be vectors.
        episodes: How many episodes to run. One that reaches 100,000 steps is cut, with a warning.
        seed: It seeds the first reset and the sampling, so the same seed gives the same result.
        sample: Whether to draw the actions, as training does. Otherwise they are the most likely.
        env_kwargs: Keyword arguments for ``gymnasium.make``, or for the function ``env``.
        wrappers: What to wrap ``env`` in, as for `train`. With an id as ``env``, those of the
            policy's run must be passed again, or ``[]`` to go without them.
    """
    require_policy(policy)
    episodes = checks.integer("episodes", episodes)
    seed = resolved_seed(seed)
    sample = checks.flag("sample", sample)
    source = _source(policy, env, env_kwargs, wrappers)
    with seeded_globals([seed]), source.opened() as made:
        evaluation = _episodes(policy, made, episodes, seed, sample)
    if spoiled := np.count_nonzero(~np.isfinite(evaluation.returns)):
        warn(
            f"{spoiled} of {episodes} evaluated episodes had an observation or a reward that is "
            "not finite, and so has their return",
            NonFiniteWarning,
        )
    return evaluation


def _source(policy: Policy, env: Any, env_kwargs: Any, wrappers: Any) -> Source:
    """A function or an environment may have its wrappers already, but an id has none."""
    source = Source(env, env_kwargs or {}, wrapping.listed(wrappers))
    trained = core_of(policy).settings["wrappers"]
    if isinstance(env, str) and source.wrappers:
        wrapping.warn_of_missing(trained, source.wrappers)
    elif isinstance(env, str) and trained and wrappers is None:
        raise ValueError(
            f"the policy was trained in wrappers; {wrapping.advice(trained)}, or wrappers=[] "
            "(--no-wrappers) to go without them"
        )
    return source


def _episodes(policy: Policy, env: Any, count: int, seed: int, sample: bool) -> Evaluation:
    require_same_spaces(policy, env)
    draw = policy.drawing(np.random.default_rng([seed, 1]) if sample else None)
    play = _in_vector if is_vector(env) else _in_one
    returns, lengths = map(np.array, zip(*play(policy, draw, env, count, seed), strict=True))
    return Evaluation(returns, lengths)


def _in_one(policy: Policy, draw: Draw, env: Any, count: int, seed: int) -> list[Score]:
    scorekeeper, method, space = Scorekeeper(env), mask_method(env), policy.actions
    scores: list[Score] = []
    seed_spaces(env, seed)
    observation, info = env.reset(seed=seed)
    reward_sum, length, endless = 0.0, 0, 0

    def place(_: int) -> str:
        return f"at step {length} of episode {len(scores)} of the evaluation"

    while len(scores) < count:
        masks = checked_masks(space, [mask_of(method, info)], place) if policy.takes_masks else None
        actions, blind = draw(policy.stacked([observation]), masks)
        (command,) = space.separated(space.for_environment(actions))
        observation, reward, terminated, truncated, info = env.step(command)
        reward_sum += reward_of(reward)
        length += 1
        is_cut = bool(blind) or scorekeeper.length + length >= MAX_EPISODE_STEPS
        if terminated or truncated or is_cut:
            scorekeeper.end(reward_sum, length)
            reward_sum, length = 0.0, 0
            if len(scores) + 1 < count or scorekeeper.needs_reset:
                observation, info = env.reset()
            if (score := scorekeeper.score(is_last_part=is_cut)) is not None:
                scores.append((math.nan, score[1]) if blind else score)
                endless += not (terminated or truncated or blind)
    if endless:
        warn(
            f"{endless} of {count} episodes had not ended after {MAX_EPISODE_STEPS:,} steps, and "
            "were cut; give the environment a time limit with max_episode_steps"
        )
    return scores


def _in_vector(policy: Policy, draw: Draw, envs: Any, count: int, seed: int) -> list[Score]:
    """Each environment has its share, since the first episodes to end would be the short ones."""
    left = np.array([len(range(env, count, envs.num_envs)) for env in range(envs.num_envs)])
    spoiled = np.zeros(envs.num_envs, bool)
    waited = np.zeros(envs.num_envs, np.int64)
    episodes = VectorEpisodes(envs, seed)
    scores: list[Score] = []
    while left.any():
        masks = episodes.masks(policy)
        actions, blind = draw(episodes.observations, masks)
        spoiled[blind] = True
        waited += 1
        for env, ended in episodes.step(policy, actions, masks).items():
            if left[env]:
                scores.append((math.nan if spoiled[env] else ended.total, ended.length))
                left[env] -= 1
            spoiled[env] = waited[env] = 0
        if (waited[left > 0] > MAX_EPISODE_STEPS).any():
            raise ValueError(
                f"an episode had not ended after {MAX_EPISODE_STEPS:,} steps, and a vector "
                "environment's cannot be cut; give it a time limit"
            )
    return scores


def require_same_spaces(policy: Policy, env: Any, name: str = "the policy") -> None:
    settings = core_of(policy).settings
    observed = spaces.describe(env)
    taken = [describe_actions(space(env)) for space in (own_action_space, action_space_of)]
    if json.dumps(observed) != json.dumps(settings["env_spec"]):
        problem = f"observes {settings['env_spec']}, and the environment gives {observed}"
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
