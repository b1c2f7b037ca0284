"""Action masks: where an environment keeps them, and which choices they allow."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..paths.wrappers import layers_of
from .actions import Actions, CategoricalActions

INFO_KEY = "action_mask"
METHOD = "action_masks"


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the ``action_masks`` of the outermost wrapper that has one, or of the environment."""
    methods = (getattr(layer, METHOD, None) for layer in layers_of(env))
    return next(filter(callable, methods), None)


def mask_in(info: Any) -> Any:
    return info.get(INFO_KEY) if isinstance(info, Mapping) else None


def mask_of(method: Callable[[], Any] | None, info: Any) -> Any:
    """Return an environment's mask for its next action, or None if it gives none."""
    return mask_in(info) if method is None else method()


def flat_masks(actions: Actions, given: Any, leading: tuple[int, ...], name: str) -> Array:
    """Return a row of flags for each action. A tuple, as Gymnasium has it, holds each part's."""
    if not isinstance(actions, CategoricalActions):
        raise ValueError(f"{name} needs discrete actions, and this policy's are in a Box")
    if isinstance(given, tuple) and len(given) == len(actions.sizes) and np.ndim(given[0]):
        given = np.concatenate([checks.numeric(name, part) for part in given], axis=-1)
    mask = checks.numeric(name, given)
    shape = (*leading, actions.width)
    if mask.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, with a flag for each choice, got {mask.shape}"
        )
    flags = mask.astype(bool)
    if (flags != mask).any():  # A mask to add to logits has the opposite sense.
        raise ValueError(f"{name} must hold 1 where a choice is allowed and else 0, got {given!r}")
    return flags.reshape(-1, actions.width)


def require_choice(actions: Any, masks: Array, place: Callable[[int], str]) -> None:
    """Raise unless every row allows a choice in each part of the action."""
    starts = actions.first_columns
    has_choice = np.logical_or.reduceat(masks, starts, axis=1)
    if not has_choice.all():
        row, part = np.argwhere(~has_choice)[0]
        what = "every action" if len(starts) == 1 else f"every choice of the action's part {part}"
        raise ValueError(f"{what} is masked {place(row)}; a mask must allow at least one")


def checked_masks(actions: Actions, given: list[Any], place: Callable[[int], str]) -> Array:
    """Return the masks that several environments gave, one each. ``place`` says where one is."""
    try:  # All at once, since a simulator may have thousands.
        masks = flat_masks(actions, np.array(given), (len(given),), INFO_KEY)
    except (ValueError, TypeError, RuntimeError):  # They have parts, or one is at fault.
        masks = _one_by_one(actions, given, place)
    require_choice(actions, masks, place)
    return masks


def _one_by_one(actions: Actions, given: list[Any], place: Callable[[int], str]) -> Array:
    rows = []
    for number, mask in enumerate(given):
        if mask is None:
            raise ValueError(
                f"the policy needs an action mask, and the environment gave none {place(number)}; "
                f'put it in info["{INFO_KEY}"], or add a method {METHOD}()'
            )
        try:
            rows.append(flat_masks(actions, mask, (), "the environment's action mask"))
        except ValueError as error:
            advice = "to train without it, pass masks=False (--no-masks)"
            raise ValueError(f"{place(number)}, {error}; {advice}") from None
    return np.concatenate(rows)
