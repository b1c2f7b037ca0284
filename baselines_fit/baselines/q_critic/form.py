"""Between the caller's observations and actions, and the flat rows that the critic keeps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...networks.towers import is_image
from ...optimizers.context import State
from ...paths import spaces
from ...paths.wrappers import action_space_of, is_a

# It takes observations, and gives actions, or actions and a bonus.
Act = Callable[[Any], Any]

_NO_BOUND = 1e30  # This is how people write that there is none.


def describe_box(env_spec: Any, action_space: Any) -> dict[str, Any]:
    """Return the bounds of the actions as JSON, so that a saved critic needs no Gymnasium."""
    space = action_space
    if space is None and any(hasattr(env_spec, f"{one}action_space") for one in ("", "single_")):
        space = action_space_of(env_spec)
    if space is None:
        raise ValueError("action_space is needed, since env_spec has none")
    if isinstance(space, dict) and space.keys() == {"low", "high"}:
        return space
    if not is_a(space, "Box") or space.dtype.kind != "f":
        raise ValueError(
            f"action values need a Box of floats as the action space, got {space}; "
            "for other actions use PPO, or the Critic"
        )
    if not (np.abs([space.low, space.high], dtype=np.float64) < _NO_BOUND).all():
        raise ValueError(f"action values need finite bounds on every action, got {space}")
    return {"low": space.low.tolist(), "high": space.high.tolist()}


@dataclass(frozen=True)
class Form:
    space: spaces.Space
    action_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        for shape in filter(is_image, spaces.box_shapes(self.space)):
            raise ValueError(
                f"action values cannot be learned from images, got observations of shape "
                f"{tuple(shape)}; use PPO or the Critic, or flatten them if they are no images"
            )

    def flat_actions(self, name: str, actions: Any, leading: tuple[int, ...]) -> Array:
        """Return a row for each action. One of a single number may lack its own axis."""
        array = checks.numeric(name, actions)
        width = math.prod(self.action_shape)
        shape = leading + self.action_shape
        if array.shape != shape and not (width == 1 and array.shape in (leading, (*leading, 1))):
            raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
        return array.reshape(-1, width)

    def dtypes_of(self, observations: Any, notes: State) -> State:
        """Note, as an empty array, a dtype for each part that holds these and the earlier ones."""
        parts = {f"dtype.{n}": part for n, part in enumerate(_leaves(self.space, observations))}
        return {
            name: np.zeros(0, np.result_type(part, notes.get(name, part)))
            for name, part in parts.items()
        }

    def observations(self, rows: Array, notes: State) -> Any:
        """Return flat rows in the space's form, with the noted dtypes."""
        dtypes = (array.dtype for name, array in _sorted_dtypes(notes))
        return _unflattened(self.space, rows, dtypes)

    def ask(self, policy: Act, rows: Array, notes: State) -> tuple[Array, Array]:
        """Return the policy's flat actions in these observations, and its bonus."""
        count = len(rows)
        if count == 0:
            return np.zeros((0, math.prod(self.action_shape))), np.zeros(0)
        answer = policy(self.observations(rows, notes))
        actions, bonus = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, 0.0)
        bonus = checks.numeric("the policy's bonus", bonus)
        if bonus.shape not in ((), (count,), (count, 1)):
            raise ValueError(f"the policy's bonus must have shape ({count},), got {bonus.shape}")
        actions = self.flat_actions("the policy's actions", actions, (count,))
        return actions, np.full(count, bonus.ravel(), np.float64)


def _sorted_dtypes(notes: State) -> list[tuple[str, Array]]:
    names = (f"dtype.{number}" for number in range(len(notes)))
    return [(name, notes[name]) for name in names if name in notes]


def _leaves(space: spaces.Space, observations: Any) -> Iterator[Array]:
    """Yield the array of each part in the space's order. Flat rows stand for all their parts."""
    if "box" in space or "discrete" in space:
        yield observations
        return
    is_flat = isinstance(observations, np.ndarray)
    for key, part in spaces.parts_of(space).items():
        yield from _leaves(part, observations if is_flat else spaces.part_at(observations, key))


def _unflattened(space: spaces.Space, rows: Array, dtypes: Iterator[np.dtype]) -> Any:
    if "box" in space:
        with np.errstate(invalid="ignore"):
            cast = rows.astype(next(dtypes, rows.dtype))
        # An environment may reset to whole numbers, and then step to others.
        is_cut = cast.dtype.kind != "f" and (cast != rows).any()
        return (rows if is_cut else cast).reshape(len(rows), *space["box"])
    if "discrete" in space:
        next(dtypes, None)
        blocks = np.hsplit(rows, np.cumsum(space["discrete"])[:-1])
        numbers = np.column_stack([block.argmax(axis=1) for block in blocks]) + space["start"]
        return numbers.reshape(len(rows), *space.get("shape", ()))
    parts = {}
    for key, part in spaces.parts_of(space).items():
        own, rows = np.hsplit(rows, [spaces.width_of(part)])
        parts[key] = _unflattened(part, own, dtypes)
    return parts if "dict" in space else tuple(parts.values())
