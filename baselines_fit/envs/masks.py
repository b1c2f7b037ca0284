"""Action masks: where an environment keeps them, and which choices they allow."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from .actions import Actions, NestedActions
from .wrappers import layers_of

MASK_KEY = "action_mask"  # This is in an info, or in an observation.
_ATTRIBUTE = "action_masks"  # This is a method, or the mask itself.


def holds_mask(env: Any) -> bool:
    return any(getattr(layer, _ATTRIBUTE, None) is not None for layer in layers_of(env))


def held_mask(env: Any) -> Any:
    """Return the ``action_masks`` of the outermost wrapper that has any, or of the environment."""
    for layer in layers_of(env):
        if (held := getattr(layer, _ATTRIBUTE, None)) is not None:
            return held() if callable(held) else held
    return None


def mask_in(entries: Any) -> Any:
    """Return the mask in an info or an observation, or None."""
    return entries.get(MASK_KEY, None) if isinstance(entries, Mapping) else None


def masks_in(batch: Any, count: int) -> list[Any]:
    """Return each environment's mask or None, from a list of infos or from a dict of batches."""
    if isinstance(batch, list):
        return list(map(mask_in, batch))
    if (masks := mask_in(batch)) is None:
        return [None] * count
    if isinstance(masks, Mapping):  # These two have a batch for each part.
        masks = [_own_parts(masks, env) for env in range(count)]
    elif isinstance(masks, tuple) and np.ndim(masks[0]) == 2:
        masks = list(zip(*masks, strict=True))
    if len(masks) != count:
        raise ValueError(f"{MASK_KEY!r} must have a mask for each of {count} environments")
    present = batch.get(f"_{MASK_KEY}", [True] * count)
    return [mask if has else None for mask, has in zip(masks, present, strict=True)]


def _own_parts(batch: Any, env: int) -> Any:
    if not isinstance(batch, Mapping):
        return batch[env]
    # In a vector's info, ``_key`` says which environments have that key.
    flags = {key: batch[f"_{key}"] for key in batch if f"_{key}" in batch}
    keys = batch.keys() - {f"_{key}" for key in flags}
    return {key: _own_parts(batch[key], env) for key in keys if key not in flags or flags[key][env]}


def flat_masks(actions: Actions, given: Any, leading: tuple[int, ...], name: str) -> Array:
    """Return a row of flags for each action.

    The flags of an action's parts lie end to end, or each part has its own row, list or array.
    """
    if not actions.sizes:
        raise ValueError(f"{name} needs discrete actions, and this policy's are in a Box")
    if isinstance(actions, NestedActions) and _has_parts(actions, given):
        return _masks_of_parts(actions, given, leading, name)
    mask = _end_to_end(given, actions.sizes, leading, name)
    shape = (*leading, sum(actions.sizes))
    if mask.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, with a flag for each choice, got {mask.shape}"
        )
    flags = mask.astype(bool)
    if (flags != mask).any():  # A mask to add to logits has the opposite sense.
        raise ValueError(f"{name} must hold 1 where a choice is allowed and else 0, got {given!r}")
    return flags.reshape(-1, shape[-1])


def _has_parts(actions: NestedActions, given: Any) -> bool:
    is_tuple = isinstance(given, tuple) and len(given) == len(actions.parts)
    return is_tuple or isinstance(given, Mapping)


def _masks_of_parts(
    actions: NestedActions, given: Any, leading: tuple[int, ...], name: str
) -> Array:
    """A mask is nested as the action is. A part of numbers has none, and any other may lack one."""
    keys = list(actions.parts)
    masks = dict(given) if isinstance(given, Mapping) else dict(zip(keys, given, strict=True))
    if unknown := masks.keys() - set(keys):
        raise ValueError(f"{name} has {unknown.pop()!r}, and the action has the parts {keys}")
    rows = []
    for key, part in actions.parts.items():
        if masks.get(key) is None or not part.sizes:
            rows.append(np.ones((math.prod(leading), sum(part.sizes)), bool))
        else:
            rows.append(flat_masks(part, masks[key], leading, f"{name}[{key!r}]"))
    return np.hstack(rows)


def _end_to_end(given: Any, sizes: tuple[int, ...], leading: tuple[int, ...], name: str) -> Array:
    if isinstance(given, list) and leading:
        return np.array([_end_to_end(each, sizes, leading[1:], name) for each in given])
    if isinstance(given, list | tuple) and len(given) == len(sizes) and np.ndim(given[0]):
        parts = [checks.numeric(name, part) for part in given]
        if (lengths := tuple(part.shape[-1] for part in parts if part.ndim)) != sizes:
            raise ValueError(
                f"{name} must have {sizes} flags for the action's parts, got {lengths}"
            )
        return np.concatenate(parts, axis=-1)
    mask = checks.numeric(name, given)
    has_rows = len(sizes) > 1 and mask.shape[: len(leading)] == leading
    if has_rows and {mask.shape[-1:]} == {(size,) for size in sizes}:
        return mask.reshape(*leading, -1)
    return mask


def require_choice(actions: Actions, masks: Array, place: Callable[[int], str]) -> None:
    """Raise unless every row allows a choice in each part of the action."""
    starts = np.cumsum([0, *actions.sizes[:-1]])
    has_choice = np.logical_or.reduceat(masks, starts, axis=1)
    if not has_choice.all():
        row, part = np.argwhere(~has_choice)[0]
        what = "every action" if len(starts) == 1 else f"every choice of the action's part {part}"
        raise ValueError(f"{what} is masked {place(row)}; a mask must allow at least one")


def checked_masks(actions: Actions, given: list[Any], place: Callable[[int], str]) -> Array:
    """Return the masks that several environments gave, one each. ``place`` says where one is."""
    try:  # All at once, since a simulator may have thousands.
        masks = flat_masks(actions, np.array(given), (len(given),), MASK_KEY)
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
                f'put it in info["{MASK_KEY}"], or add a method {_ATTRIBUTE}()'
            )
        try:
            rows.append(flat_masks(actions, mask, (), "the environment's action mask"))
        except ValueError as error:
            advice = "to train without it, pass masks=False (--no-masks)"
            raise ValueError(f"{place(number)}, {error}; {advice}") from None
    return np.concatenate(rows)
