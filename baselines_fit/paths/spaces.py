"""Observation spaces, and flattening a whole path's observations as Gymnasium flattens one."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from .nested import map_nested

# A space is kept as JSON, so that a saved model needs no Gymnasium:
# {"box": shape}, {"discrete": sizes, "start": starts}, {"tuple": spaces} or {"dict": {key: space}}.
# A MultiDiscrete space also has its "shape". JSON's keys are text, so keys are matched as text.
Space = dict[str, Any]


def describe(env_spec: Any) -> Space:
    spec = env_spec
    for attribute in ("single_observation_space", "observation_space"):
        spec = getattr(spec, attribute, spec)
    if isinstance(spec, dict) and spec.keys() & {"box", "discrete", "tuple", "dict"}:
        return spec
    if isinstance(spec, Integral | tuple | list):
        return {"box": list(checks.shape("env_spec", spec))}
    kinds = {kind.__name__ for kind in type(spec).__mro__}
    if hasattr(spec, "flat_dim"):
        shape = getattr(spec, "shape", None)
        whole = isinstance(shape, tuple) and math.prod(shape) == spec.flat_dim
        return {"box": [int(n) for n in shape or ()] if whole else [int(spec.flat_dim)]}
    if kinds & {"Box", "MultiBinary"}:
        return {"box": [int(n) for n in spec.shape]}
    if kinds & {"Discrete", "MultiDiscrete"}:
        sizes = np.ravel(spec.nvec if "MultiDiscrete" in kinds else spec.n)
        starts = np.broadcast_to(np.ravel(getattr(spec, "start", 0)), sizes.shape)
        shape = {"shape": list(np.shape(spec.nvec))} if "MultiDiscrete" in kinds else {}
        return {"discrete": sizes.tolist(), "start": starts.tolist(), **shape}
    if "Tuple" in kinds:
        return {"tuple": [describe(part) for part in spec.spaces]}
    if "Dict" in kinds:
        parts = {str(key): describe(part) for key, part in spec.spaces.items()}
        if len(parts) < len(spec.spaces):
            raise ValueError(f"env_spec's keys must differ as text, got {list(spec.spaces)}")
        return {"dict": parts}
    raise TypeError(
        "env_spec must be an environment, a Box, Discrete, MultiDiscrete, MultiBinary, Tuple or "
        f"Dict space, a width or a shape, got {spec!r}"
    )


def width_of(space: Space) -> int:
    if "box" in space:
        return math.prod(space["box"])
    if "discrete" in space:
        return sum(space["discrete"])
    return sum(map(width_of, _parts(space).values()))


def _parts(space: Space) -> dict[Any, Space]:
    return space["dict"] if "dict" in space else dict(enumerate(space["tuple"]))


def _is_nested(space: Space) -> bool:
    return "dict" in space or "tuple" in space


def box_shapes(space: Space) -> list[list[int]]:
    """The shape of each box in the space."""
    if _is_nested(space):
        return [shape for part in _parts(space).values() for shape in box_shapes(part)]
    return [list(space["box"])] if "box" in space else []


def as_arrays(space: Space, observations: Any, name: str) -> Any:
    """The observations as an array, or as the dict or tuple of arrays that the space calls for.

    A dict keeps its own keys, and loses those that the space does not have.
    """
    is_listed = isinstance(observations, list) and len(observations) > 0
    example = observations[0] if is_listed else observations
    if not _is_nested(space) or not isinstance(example, Mapping if "dict" in space else tuple):
        return checks.numeric(name, observations)
    columns = _columns(space, observations, name)
    parts = {
        key: as_arrays(part, columns[key], f"{name}[{key!r}]")
        for key, part in _parts(space).items()
    }
    if "tuple" in space:
        return tuple(parts.values())
    return {key: parts[str(key)] for key in example if str(key) in parts}


def flatten_leading(space: Space, observations: Any, name: str) -> tuple[Array, tuple[int, ...]]:
    """`flatten` for observations with any leading axes; and the shape of those axes."""
    arrays = as_arrays(space, observations, name)
    leading = _leading_axes(space, arrays, name)

    def as_rows(array: Array) -> Array:
        if array.shape[: len(leading)] != leading:
            raise ValueError(
                f"all parts of {name} must begin with the axes {leading}, got shape {array.shape}"
            )
        return array.reshape(math.prod(leading), *array.shape[len(leading) :])

    return flatten(space, map_nested(as_rows, arrays), name), leading


def _leading_axes(space: Space, arrays: Any, name: str) -> tuple[int, ...]:
    """The axes before one observation's. The space's own form goes before the flat one."""
    if not isinstance(arrays, np.ndarray):
        key, part = next(iter(_parts(space).items()))
        return _leading_axes(part, _part(arrays, key), f"{name}[{key!r}]")
    width = width_of(space)
    if _is_nested(space):
        # NumPy stacks tuples of scalars into one array.
        own_shape = (len(space["tuple"]) if "tuple" in space else width,)
    else:
        own_shape = tuple(space.get("box") or space.get("shape", ()))
    split = arrays.ndim - len(own_shape)
    if split >= 0 and arrays.shape[split:] == own_shape:
        return arrays.shape[:split]
    if arrays.shape[-1:] == (width,):
        return arrays.shape[:-1]
    if width == 1:
        return arrays.shape
    raise ValueError(f"{name} must end with the axes {own_shape}, got shape {arrays.shape}")


def flatten(space: Space, observations: Any, name: str, widths: tuple[int, ...] = ()) -> Array:
    """A matrix with a row per step, in the observations' own dtype where they have one.

    Rows that are already flat pass as they are; so do rows of any of the other ``widths``.
    """
    if _is_nested(space):
        columns = _columns(space, observations, name)
        if columns is not None:
            parts = [
                flatten(part, columns[key], f"{name}[{key!r}]")
                for key, part in _parts(space).items()
            ]
            if len({len(part) for part in parts}) > 1:
                raise ValueError(f"the parts of {name} differ in length: {[len(p) for p in parts]}")
            return np.concatenate(parts, axis=1)
    array, width = checks.numeric(name, observations), width_of(space)
    if array.ndim == 2 and (array.shape[1] == width or array.shape[1] in widths):
        return array
    if array.shape == (0,) or (
        array.ndim and "box" in space and list(array.shape[1:]) == list(space["box"])
    ):
        return array.reshape(len(array), width)
    if array.ndim and "discrete" in space and math.prod(array.shape[1:]) == len(space["discrete"]):
        return _one_hot(space, array.reshape(len(array), len(space["discrete"])), name)
    if array.ndim == 1 and width == 1:
        return array[:, None]
    shape = ", ".join(map(str, space.get("box") or [width]))
    raise ValueError(
        f"{name} must have shape (steps, {shape}), got {array.shape}: the width is wrong"
    )


def _columns(space: Space, observations: Any, name: str) -> Any:
    """Each part's values over time, from a container of arrays or a list of containers.

    None means that the observations are flat.
    """
    keys, kind = list(_parts(space)), Mapping if "dict" in space else tuple
    try:
        if isinstance(observations, kind):
            return {key: _part(observations, key) for key in keys}
        if len(observations) and isinstance(observations[0], kind):
            return {key: [_part(step, key) for step in observations] for key in keys}
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"{name} must have the parts {keys} at every step") from None
    if "tuple" in space and np.shape(observations)[1:] == (len(keys),) != (width_of(space),):
        return dict(enumerate(np.asarray(observations).T))  # Tuples of scalars, stacked by NumPy.
    return None


def _part(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping) and key not in container:
        return {str(own): part for own, part in container.items()}[str(key)]
    return container[key]


def _one_hot(space: Space, values: Array, name: str) -> Array:
    sizes, finite = np.array(space["discrete"]), np.isfinite(values)
    codes = np.where(finite, values - np.array(space["start"]), 0)
    if (wrong := (codes < 0) | (codes >= sizes) | (codes % 1 != 0)).any():
        step, column = np.argwhere(wrong)[0]
        low = space["start"][column]
        raise ValueError(
            f"{name} has {values[step, column]} at step {step}; "
            f"its space holds the integers from {low} to {low + sizes[column] - 1}"
        )
    flat = np.zeros((len(values), sizes.sum()), np.uint8 if finite.all() else np.float32)
    np.put_along_axis(flat, codes.astype(np.int64) + np.cumsum(sizes) - sizes, 1, axis=1)
    if not finite.all():
        flat[~finite.all(axis=1)] = np.nan
    return flat
