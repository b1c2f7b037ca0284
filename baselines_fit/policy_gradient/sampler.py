"""Steps several environments behind one call of the policy, and can be resumed to the bit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..errors import warn
from ..paths.nested import map_nested
from ..paths.path import Path
from ..randomness import generator_state, restored_generator
from ..storage.migrations import migrated_state, versioned_state
from ..storage.state_dicts import prefixed, under
from .masks import checked_masks, mask_in, mask_method, mask_of
from .policy import Policy
from .scoring import Ended, Scorekeeper, kept, reward_of
from .seeding import seed_globals, seed_spaces, separate_spaces

_MAX_REPLAYED_STEPS = 100_000


class _Episode:
    """An environment's current episode.

    It begins with a seed of its own. So the seed and the actions so far are the environment's
    state, whatever that is made of, and loading replays them.
    """

    __slots__ = ("actions", "env", "info", "length", "observation", "reward_sum", "seed", "start")

    def __init__(self, env: Any, seed: int, start: int = 0) -> None:
        self.env = env
        self.seed = seed
        self.start = start  # Its steps begin at this time in the current batch.
        self.reward_sum = 0.0
        self.length = 0
        self.actions: list[Array] = []  # It has an array for each earlier batch.
        seed_spaces(env, seed)
        self.observation, self.info = env.reset(seed=seed)

    def fingerprint(self) -> Array:
        """Give numbers that show whether a replay has reached the same state."""
        parts: list[Any] = [self.reward_sum, self.length]
        map_nested(parts.append, self.observation)
        return np.concatenate(parts, axis=None, dtype=np.float64)


class _Piece(NamedTuple):
    """The steps of one episode in the current batch."""

    env: int
    times: slice
    first_step: int
    terminated: bool
    cut: bool
    final_observation: Any


class Sampler:
    """Collects batches of steps. Episodes go on from one batch to the next."""

    policy: Policy  # It is set later, since its form depends on whether there are masks.

    def __init__(self, envs: Sequence[Any], rng: np.random.Generator) -> None:
        self._rng = rng
        self._mask_methods = [mask_method(env) for env in envs]
        separate_spaces(envs)
        self._scorekeepers = [Scorekeeper(env) for env in envs]
        self._episodes = [self._new_episode(env) for env in envs]

    @property
    def has_masks(self) -> bool:
        return any(self._mask_methods) or any(mask_in(e.info) is not None for e in self._episodes)

    def masks(self) -> Array | None:
        """Return the masks of the next actions, if the policy takes them."""
        if not self.policy.takes_masks:
            return None
        episodes = self._episodes
        given = list(map(mask_of, self._mask_methods, (episode.info for episode in episodes)))

        def place(number: int) -> str:
            episode = episodes[number]
            return f"at step {episode.length} of the episode with the seed {episode.seed}"

        return checked_masks(self.policy.actions, given, place)

    def collect(self, steps: int, noise: Any = None) -> tuple[list[Path], list[Ended]]:
        """Give the paths, and the episodes that ended and were finite.

        Where the environments do not divide the steps, the first ones take one more each.
        ``noise`` stands in for the generator that the actions are drawn with.
        """
        policy = self.policy
        episodes = self._episodes
        envs = len(episodes)
        times = math.ceil(steps / envs)
        draw = policy.drawing(noise or self._rng)
        actions = np.empty((times, envs, policy.actions.width))
        rewards = np.empty((envs, times))
        observations = []
        masks: list[Any] = []
        pieces = []
        finished = []
        seed_globals([number for episode in episodes for number in (episode.seed, episode.length)])

        for time in range(times):
            observations.append(policy.stacked([episode.observation for episode in episodes]))
            masks.append(self.masks())
            actions[time], blind = draw(observations[-1], masks[-1])
            commands = self._commands(actions[time, : steps - time * envs])
            for number, command in enumerate(commands):
                episode = episodes[number]
                episode.observation, reward, terminated, truncated, info = episode.env.step(command)
                episode.info = info
                reward = reward_of(reward)
                rewards[number, time] = reward
                episode.reward_sum += reward
                episode.length += 1
                # A simulation that gave a NaN would go on giving them, so its episode is ended.
                if terminated or truncated or number in blind or not math.isfinite(reward):
                    pieces.append(self._piece(number, time + 1, bool(terminated), cut=False))
                    scorekeeper = self._scorekeepers[number]
                    scorekeeper.end(episode.reward_sum, episode.length)
                    info = kept(info)
                    episodes[number] = self._new_episode(episode.env, start=time + 1)
                    score = scorekeeper.score()
                    if score is not None and math.isfinite(score[0]):
                        finished.append(Ended(*score, info))

        for number, episode in enumerate(episodes):
            stop = len(range(number, steps, envs))
            if stop > episode.start:
                pieces.append(self._piece(number, stop, terminated=False, cut=True))
                if episode.length <= _MAX_REPLAYED_STEPS:
                    episode.actions.append(actions[episode.start : stop, number].copy())
            episode.start = 0

        batch = {
            "observations": map_nested(lambda *parts: np.stack(parts, axis=1), *observations),
            "actions": actions.swapaxes(0, 1).copy(),
            "rewards": rewards,
        }
        if policy.takes_masks:
            batch["masks"] = np.stack(masks, axis=1)
        pieces.sort(key=lambda piece: piece.env)
        return [_path(batch, piece) for piece in pieces], finished

    def _new_episode(self, env: Any, start: int = 0) -> _Episode:
        return _Episode(env, int(self._rng.integers(2**31)), start)

    def _commands(self, actions: Array) -> list[Any]:
        """Return what the environments take, for actions as the policy keeps them."""
        space = self.policy.actions
        return space.separated(space.for_environment(actions))

    def _piece(self, number: int, stop: int, terminated: bool, cut: bool) -> _Piece:
        episode = self._episodes[number]
        first_step = episode.length - (stop - episode.start)
        # This copies it, since an environment may write its next observation into the same array.
        final = map_nested(lambda part: part[0], self.policy.stacked([episode.observation]))
        return _Piece(number, slice(episode.start, stop), first_step, terminated, cut, final)

    def state_dict(self) -> dict[str, Array]:
        state = {"generator": generator_state(self._rng)}
        no_actions = np.zeros((0, self.policy.actions.width))
        for number, episode in enumerate(self._episodes):
            own = {
                "seed": np.array(episode.seed),
                "actions": np.concatenate([no_actions, *episode.actions]),
                "fingerprint": episode.fingerprint(),
            }
            state |= prefixed(f"{number}.", own)
        return versioned_state("Sampler", state)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        state = migrated_state("Sampler", state)
        self._rng = restored_generator(state["generator"])
        repeated = True
        for number, old in enumerate(self._episodes):
            episode = self._replayed(old.env, under(f"{number}.", state))
            repeated = repeated and episode is not None
            self._episodes[number] = episode or self._new_episode(old.env)
        if not repeated:
            warn("the environment did not repeat its unfinished episode, so a new one begins")

    def _replayed(self, env: Any, saved: Mapping[str, Array]) -> _Episode | None:
        """Return the saved episode, or None if the environment does not come to the same state."""
        episode = _Episode(env, int(saved["seed"]))
        actions = saved["actions"].reshape(-1, self.policy.actions.width)
        episode.actions.append(actions)
        for command in self._commands(actions):
            episode.observation, reward, terminated, truncated, episode.info = env.step(command)
            episode.reward_sum += reward_of(reward)
            episode.length += 1
            if terminated or truncated:
                return None
        is_same = np.array_equal(episode.fingerprint(), saved["fingerprint"], equal_nan=True)
        return episode if is_same else None


def _path(batch: Mapping[str, Any], piece: _Piece) -> Path:
    """Return a path whose arrays are views of the batch's, which begin with (envs, times)."""
    length = piece.times.stop - piece.times.start
    return {
        **map_nested(lambda array: array[piece.env, piece.times], batch),
        "steps": np.arange(piece.first_step, piece.first_step + length),
        "terminated": piece.terminated,
        "cut": piece.cut,
        "final_observation": piece.final_observation,
    }
