"""Observation spaces, and flattening a whole path's observations as Gymnasium flattens one."""

import json
import math
import shlex
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .. import checks, limits
from ..checks import Array
from .nested import keys_of, map_nested
from .wrappers import is_a

# A space is kept as JSON, so that a saved model needs no Gymnasium:
# {"box": shape}, {"discrete": sizes, "start": starts}, {"tuple": spaces} or {"dict": {key: space}}.
# A MultiDiscrete space also has its "shape". JSON's keys are text, so keys are matched as text.
Space = dict[str, Any]
_NESTED = {"dict", "tuple"}


def describe(env_spec: Any) -> Space:
    """Return the `Space` of an environment, of a space object, or of a width or a shape."""
    spec = env_spec
    for attribute in ("single_observation_space", "observation_space"):
        spec = getattr(spec, attribute, spec)
    space = _describe(spec, spec, ())
    if space is not spec:  # A stored model opens whatever its size.
        _require_within_limits(space)
    return space


def _describe(spec: Any, whole: Any, place: tuple[Any, ...]) -> Space:
    """``place`` has the keys that lead from the ``whole`` space to this part of it."""
    if isinstance(spec, dict) and spec.keys() & {"box", "discrete", "tuple", "dict"}:
        return spec
    if isinstance(spec, Integral | tuple | list):
        return {"box": list(checks.shape("env_spec", spec))}
    if hasattr(spec, "flat_dim"):
        return _describe_rllab(spec)
    # Classes are known by their names, so that Gymnasium need not be imported.
    if is_a(spec, "Box", "MultiBinary"):
        return {"box": [int(length) for length in spec.shape]}
    if is_a(spec, "MultiDiscrete"):
        return {**_describe_discrete(spec, spec.nvec), "shape": list(np.shape(spec.nvec))}
    if is_a(spec, "Discrete"):
        return _describe_discrete(spec, spec.n)
    if is_a(spec, "Tuple"):
        return {
            "tuple": [_describe(part, whole, (*place, n)) for n, part in enumerate(spec.spaces)]
        }
    if is_a(spec, "Dict"):
        parts = {
            str(key): _describe(part, whole, (*place, key)) for key, part in spec.spaces.items()
        }
        if len(parts) < len(spec.spaces):
            raise ValueError(f"env_spec's keys must differ as text, got {list(spec.spaces)}")
        return {"dict": parts}
    if place:
        raise TypeError(_unusable_part(spec, whole, place))
    raise TypeError(
        "env_spec must be an environment, a Box, Discrete, MultiDiscrete, MultiBinary, Tuple or "
        f"Dict space, a width or a shape, got {spec!r}"
    )


def _unusable_part(spec: Any, whole: Any, place: tuple[Any, ...]) -> str:
    name = ".".join(map(str, place))
    keys = whole.spaces if is_a(whole, "Dict") else range(len(whole.spaces))
    others = [key for key in keys if key != place[0]]
    wrapper = shlex.quote(f"gymnasium.wrappers:FilterObservation({json.dumps(others)})")
    return (
        f"the observations' part {name!r} is a {type(spec).__name__}, which has no fixed numbers; "
        f"leave it out, in train with --wrapper {wrapper}, "
        f"or in fit with --ignore {shlex.quote(name)}"
    )


def _require_within_limits(space: Space) -> None:
    width = width_of(space)
    choices = width - sum(map(math.prod, box_shapes(space)))
    advice = "give them as a Box of their features"
    limits.require("the choices of discrete observations", choices, limits.CHOICES, advice)
    advice = "shrink images, as gymnasium.wrappers.ResizeObservation does"
    limits.require("the numbers in an observation", width, limits.OBSERVED, advice)


def _describe_rllab(spec: Any) -> Space:
    shape = getattr(spec, "shape", None)
    if isinstance(shape, tuple) and math.prod(shape) == spec.flat_dim:
        return {"box": [int(length) for length in shape]}
    return {"box": [int(spec.flat_dim)]}


def _describe_discrete(spec: Any, sizes: Any) -> Space:
    sizes = np.ravel(sizes)
    starts = np.broadcast_to(np.ravel(getattr(spec, "start", 0)), sizes.shape)
    return {"discrete": sizes.tolist(), "start": starts.tolist()}


def width_of(space: Space) -> int:
    """Return the number of columns of a flat observation."""
    if "box" in space:
        return math.prod(space["box"])
    if "discrete" in space:
        return sum(space["discrete"])
    return sum(map(width_of, parts_of(space).values()))


def one_hot_columns(space: Space) -> Array:
    """Say which columns of a flat observation stand for a discrete part."""
    if space.keys() & _NESTED:
        return np.concatenate([one_hot_columns(part) for part in parts_of(space).values()])
    return np.full(width_of(space), "discrete" in space)


def parts_of(space: Space) -> dict[Any, Space]:
    return space["dict"] if "dict" in space else dict(enumerate(space["tuple"]))


def without_parts(space: Space, keys: Collection[str]) -> Space:
    if not keys or "dict" not in space:
        return space
    return {"dict": {key: part for key, part in space["dict"].items() if key not in keys}}


def columns_of(space: Space, keys: Collection[str]) -> Array:
    """Return the columns of a flat observation that these parts of a Dict have."""
    parts = space["dict"]
    widths = list(map(width_of, parts.values()))
    return np.flatnonzero(np.repeat([key in keys for key in parts], widths))


def _container_type(space: Space) -> Any:
    return Mapping if "dict" in space else tuple


def box_shapes(space: Space) -> list[list[int]]:
    """Return the shape of each box in the space."""
    if space.keys() & _NESTED:
        return [shape for part in parts_of(space).values() for shape in box_shapes(part)]
    return [list(space["box"])] if "box" in space else []


def part_shapes(space: Space) -> list[list[int]]:
    """Return the shape of each part of a flat observation, in order. A discrete one is one-hot."""
    if space.keys() & _NESTED:
        return [shape for part in parts_of(space).values() for shape in part_shapes(part)]
    return [list(space.get("box") or [width_of(space)])]


def as_arrays(space: Space, observations: Any, name: str) -> Any:
    """Return observations as an array, or as the dict or tuple of arrays that the space calls for.

    A dict keeps its own keys, and loses those that the space does not have.
    """
    is_listed = isinstance(observations, list) and len(observations) > 0
    example = observations[0] if is_listed else observations
    if not space.keys() & _NESTED or not isinstance(example, _container_type(space)):
        return checks.numeric(name, observations)
    columns = _columns(space, observations, name)
    parts = {
        key: as_arrays(part, columns[key], f"{name}[{key!r}]")
        for key, part in parts_of(space).items()
    }
    if "tuple" in space:
        return tuple(parts.values())
    return {key: parts[str(key)] for key in keys_of(example) if str(key) in parts}


def flatten_leading(space: Space, observations: Any, name: str) -> tuple[Array, tuple[int, ...]]:
    """Flatten observations with any leading axes. Return the rows, and the shape of those axes."""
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
    """Return the axes before one observation's, trying the space's shape before the flat one."""
    if not isinstance(arrays, np.ndarray):
        key, part = next(iter(parts_of(space).items()))
        return _leading_axes(part, part_at(arrays, key), f"{name}[{key!r}]")
    width = width_of(space)
    if space.keys() & _NESTED:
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
    """Return a matrix with a row per step, in the observations' own dtype where they have one.

    Rows that are already flat pass as they are; so do rows of any of the other ``widths``.
    """
    columns = None if _NESTED.isdisjoint(space) else _columns(space, observations, name)
    if columns is None:
        return _flatten_array(space, checks.numeric(name, observations), name, widths)
    parts = [
        flatten(part, columns[key], f"{name}[{key!r}]") for key, part in parts_of(space).items()
    ]
    lengths = [len(part) for part in parts]
    if len(set(lengths)) > 1:
        raise ValueError(f"the parts of {name} differ in length: {lengths}")
    return np.concatenate(parts, axis=1)


def _flatten_array(space: Space, array: Array, name: str, widths: tuple[int, ...]) -> Array:
    width = width_of(space)
    if array.ndim == 2 and (array.shape[1] == width or array.shape[1] in widths):
        return array
    if array.shape == (0,):
        return array.reshape(0, width)
    if array.ndim > 0:
        step_shape = array.shape[1:]
        if "box" in space and step_shape == tuple(space["box"]):
            return array.reshape(len(array), width)
        if "discrete" in space and math.prod(step_shape) == len(space["discrete"]):
            return one_hot(space, array.reshape(len(array), len(space["discrete"])), name)
    if array.ndim == 1 and width == 1:
        return array[:, None]
    shape = ", ".join(map(str, space.get("box") or [width]))
    raise ValueError(
        f"{name} must have shape (steps, {shape}), got {array.shape}: the width is wrong"
    )


def _columns(space: Space, observations: Any, name: str) -> Any:
    """Return each part's values over time, from a container of arrays or a list of containers.

    None means that the observations are flat.
    """
    keys = list(parts_of(space))
    kind = _container_type(space)
    try:
        if isinstance(observations, kind):
            return {key: part_at(observations, key) for key in keys}
        if len(observations) and isinstance(observations[0], kind):
            return {key: [part_at(step, key) for step in observations] for key in keys}
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"{name} must have the parts {keys} at every step") from None
    # NumPy stacks tuples of scalars into one array, which has a column for each part.
    has_column_per_part = "tuple" in space and np.shape(observations)[1:] == (len(keys),)
    if has_column_per_part and len(keys) != width_of(space):
        return dict(enumerate(np.asarray(observations).T))
    return None


def part_at(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping) and key not in keys_of(container):
        return {str(own): part for own, part in container.items()}[str(key)]
    return container[key]


def one_hot(space: Space, values: Array, name: str) -> Array:
    """Return each column as a one-hot block. A row with a non-finite value becomes all NaN."""
    sizes = np.array(space["discrete"])
    finite = np.isfinite(values)
    codes = np.where(finite, values - np.array(space["start"]), 0)
    wrong = (codes < 0) | (codes >= sizes) | (codes % 1 != 0)
    if wrong.any():
        step, column = np.argwhere(wrong)[0]
        low = space["start"][column]
        raise ValueError(
            f"{name} has {values[step, column]} at step {step}; "
            f"its space holds the integers from {low} to {low + sizes[column] - 1}"
        )
    flat = np.zeros((len(values), sizes.sum()), np.uint8 if finite.all() else np.float32)
    block_starts = np.cumsum(sizes) - sizes
    np.put_along_axis(flat, block_starts + codes.astype(np.int64), 1, axis=1)
    if not finite.all():
        flat[~finite.all(axis=1)] = np.nan
    return flat


def leaves(space: Space, observations: Any) -> Iterator[Array]:
    """Yield the array of each part in the space's order. Flat rows stand for all their parts."""
    if "box" in space or "discrete" in space:
        yield observations
        return
    is_flat = isinstance(observations, np.ndarray)
    for key, part in parts_of(space).items():
        yield from leaves(part, observations if is_flat else part_at(observations, key))


def unflatten(space: Space, rows: Array, dtypes: Iterator[np.dtype]) -> Any:
    """Undo `flatten`. Each of the `leaves` gets the next of the dtypes."""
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
    for key, part in parts_of(space).items():
        own, rows = np.hsplit(rows, [width_of(part)])
        parts[key] = unflatten(part, own, dtypes)
    return parts if "dict" in space else tuple(parts.values())
