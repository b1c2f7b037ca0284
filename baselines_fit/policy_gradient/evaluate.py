"""Runs a trained policy for whole episodes, and records a video of one."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from ..fitting.model import core_of
from ..paths import spaces
from ..paths.wrappers import action_space_of
from ..randomness import resolved_seed
from ..storage.atomic import atomic_write
from .actions import describe_actions
from .environments import opened_environments, require_single
from .policy import Policy, require_policy
from .scoring import Scorekeeper, reward_of
from .seeding import seed_spaces, seeded_globals

MAX_EPISODE_STEPS = 100_000  # Without a time limit, a policy may go round in a circle for ever.
MAX_VIDEO_STEPS = 2000  # The recorder keeps every frame in memory.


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
) -> Evaluation:
    """Run a policy for whole episodes, and return ``(returns, lengths)``.

    Args:
        policy: A policy from `train` or `load`. It does not change.
        env: A Gymnasium id, a function that makes an environment, or an environment.
        episodes: How many episodes to run. One that reaches 100,000 steps is cut, with a warning.
        seed: It seeds the first reset and the sampling, so the same seed gives the same result.
        sample: Whether to draw the actions, as training does. Otherwise they are the most likely.
        env_kwargs: Keyword arguments for ``gymnasium.make``, or for the function ``env``.
    """
    require_policy(policy)
    episodes = checks.integer("episodes", episodes)
    seed = resolved_seed(seed)
    sample = checks.flag("sample", sample)
    with seeded_globals([seed]):
        if isinstance(env, type) or not hasattr(env, "step"):
            with opened_environments(env, 1, env_kwargs or {}) as (made,):
                return _episodes(policy, made, episodes, seed, sample)
        if env_kwargs:
            raise ValueError("env_kwargs needs an id or a function as env, and not an environment")
        require_single(env)
        return _episodes(policy, env, episodes, seed, sample)


def _episodes(policy: Policy, env: Any, count: int, seed: int, sample: bool) -> Evaluation:
    _require_same_spaces(policy, env)
    rng = np.random.default_rng([seed, 1]) if sample else None
    scorekeeper = Scorekeeper(env)
    scores: list[tuple[float, int]] = []
    cut = 0
    seed_spaces(env, seed)
    observation, _ = env.reset(seed=seed)
    while len(scores) < count:
        reward_sum = 0.0
        length = 0
        ended = False
        while not ended and scorekeeper.length + length < MAX_EPISODE_STEPS:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation, rng))
            reward_sum += reward_of(reward)
            length += 1
            ended = terminated or truncated
        cut += not ended
        scorekeeper.end(reward_sum, length)
        if len(scores) + 1 < count or scorekeeper.needs_reset:
            observation, _ = env.reset()
        if (score := scorekeeper.score(is_last_part=not ended)) is not None:
            scores.append(score)
    if cut:
        warn(
            f"{cut} of {count} episodes had not ended after {MAX_EPISODE_STEPS:,} steps, and were "
            "cut; give the environment a time limit with max_episode_steps"
        )
    returns, lengths = zip(*scores, strict=True)
    return Evaluation(np.array(returns), np.array(lengths))


def _require_same_spaces(policy: Policy, env: Any) -> None:
    settings = core_of(policy).settings
    observed = spaces.describe(env)
    if observed != settings["env_spec"]:
        raise ValueError(
            f"the policy observes {settings['env_spec']}, and the environment gives {observed}"
        )
    taken = map(describe_actions, (env.action_space, action_space_of(env)))
    if settings["action_space"] not in taken:
        raise ValueError(
            f"the policy's actions are {settings['action_space']}, and the environment takes "
            f"{env.action_space}"
        )


def record_video(
    policy: Policy, env: str, file: Path, *, seed: int, sample: bool, env_kwargs: Mapping[str, Any]
) -> None:
    """Write an MP4 of the first episode that `evaluate` runs with these arguments."""
    import gymnasium

    if file.suffix.lower() != ".mp4":
        raise ValueError(f"the video's name must end in .mp4, got {file}")
    drawing = {**env_kwargs, "render_mode": "rgb_array"}
    with seeded_globals([seed]), tempfile.TemporaryDirectory() as folder:
        with opened_environments(env, 1, drawing) as (made,):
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
