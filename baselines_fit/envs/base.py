"""What the collector asks of several environments, whether they are a list or a vector."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..checks import Array
from . import spaces
from .actions import Actions
from .masks import held_mask, holds_mask, masks_in
from .scoring import Episode
from .seeding import separate_spaces
from .wrappers import Members, time_limit_of


class Outcome(NamedTuple):
    """One step of all the environments."""

    next_observations: Any  # These are from before any reset.
    rewards: Sequence[float]
    ended: dict[int, Episode]
    idle: Sequence[int]  # These took no step, or one that only reset them.


class Envs(ABC):
    """Environments that have been reset, and reset again whenever an episode ends.

    ``seeds`` gives a subclass the seed of each reset that it can seed. It adds up the keys
    ``summed`` of each episode's infos.
    """

    observations: Any  # The next step starts from these. They are stacked, and never written to.
    lengths: Any  # These are the steps so far in each episode.
    resetting: list[int]  # The next step only resets these.

    def __init__(self, env: Any, count: int, members: Members, summed: Sequence[str]) -> None:
        self.env = env  # This is the vector, or the first of a list. It has the spaces.
        self.count = count
        self.members = members
        self.summed = summed
        self.space = spaces.describe(env)
        self.resetting = []
        members.map(separate_spaces)

    @abstractmethod
    def step(self, space: Actions, actions: Array, count: int, abort: Collection[int]) -> Outcome:
        """Take actions as a policy keeps them, in the first ``count`` environments.

        The episodes of those in ``abort`` then end, if they can be made to.
        """

    @abstractmethod
    def info_masks(self) -> list[Any]:
        """Return the mask or None, in the info that came with each observation."""

    @abstractmethod
    def place(self, env: int) -> str:
        """Say where an environment is, for an error's message."""

    @abstractmethod
    def seed_material(self) -> list[int]:
        """Return numbers that seed the global generators, alike in a resumed run if it can be."""

    @abstractmethod
    def load_state_dict(self, space: Actions, state: Mapping[str, Array]) -> None:
        """Go on from what `state_dict` gave, as far as that is possible."""

    def state_dict(self, space: Actions) -> dict[str, Array]:
        return {}

    def remember(self, actions: Array, valid: Array) -> None:  # noqa: B027
        """Take note of a batch's actions, if they are part of the state."""

    def recorded_members(self) -> Members:
        """Return the environments whose recorders of episodes count, if they have any."""
        return self.members

    def time_limit(self) -> int:
        """Return the most steps that the environments allow an episode, or 0 if they do not say."""
        return min(self.members.map(time_limit_of), default=0)

    def has_masks(self) -> bool:
        return any(mask is not None for mask in self.given_masks())

    def given_masks(self) -> list[Any]:
        """Return each environment's mask as it gives it, or None where it gives none."""
        if len(self.resetting) == self.count:
            return [None] * self.count
        masks = self.held_masks() or self.info_masks()
        if all(mask is None for mask in masks):
            return masks_in(self.observations, self.count)
        return masks

    def held_masks(self) -> list[Any] | None:
        """An environment whose episode has ended is not asked, since it may have no answer."""
        if not self._members_hold_masks:
            return None
        asked = [env for env in range(self.count) if env not in self.resetting]
        masks = dict(zip(asked, self.members.map(held_mask, asked), strict=True))
        return [masks.get(env) for env in range(self.count)]

    @cached_property
    def _members_hold_masks(self) -> bool:
        return any(self.members.map(holds_mask))
