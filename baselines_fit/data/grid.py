"""Puts the paths of a `PathRecorder` back in the (steps, envs) order that a trainer keeps."""

from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..envs.nested import map_nested
from .path import Path, entry, listed


def to_grid(paths: Any, key: str) -> tuple[Any, Array]:
    """Arrange one entry of recorded paths in the order in which the steps were taken.

    Args:
        paths: The paths that one call of `PathRecorder.take` gave.
        key: An entry with a value for each step, such as "advantages".

    Returns:
        ``(grid, valid)``. The grid's first axes are (steps, envs); for an entry that is a dict
        or tuple of arrays it is one too. ``valid`` has shape (steps, envs). It is false at steps
        that only reset an environment, where the grid holds 0, and at steps that
        `add_advantages` marked as not valid.
    """
    paths = listed(paths)
    shape, regions = _regions(paths)
    valid = np.zeros(shape, bool)
    filled = np.zeros(shape, bool)
    for path, region in zip(paths, regions, strict=True):
        if filled[region].any():
            raise ValueError("paths must be those of one take, but two of them overlap")
        valid[region] = path.get("valid", True)
        filled[region] = True

    def arranged(*parts: Any) -> Array:
        arrays = [checks.numeric(key, part) for part in parts]
        for array, path in zip(arrays, paths, strict=True):
            if array.shape[:1] != path["rewards"].shape[:1]:
                raise ValueError(f"key must name an entry with a value for each step, got {key!r}")
        dtype = np.result_type(*{array.dtype for array in arrays})
        grid = np.zeros(shape + arrays[0].shape[1:], dtype)
        for array, region in zip(arrays, regions, strict=True):
            grid[region] = array
        return grid

    entries = [entry(path, key, f"paths[{number}]") for number, path in enumerate(paths)]
    return map_nested(arranged, *entries), valid


def _regions(paths: list[Path]) -> tuple[tuple[int, int], list[tuple[slice, int]]]:
    """Return the shape of the paths' grid, and the index of each path's steps within it."""
    shapes = set()
    regions = []
    for number, path in enumerate(paths):
        name = f"paths[{number}], which must come from a PathRecorder,"
        start, env, steps, envs = entry(path, "grid", name)
        shapes.add((steps, envs))
        regions.append((slice(start, start + len(path["rewards"])), env))
    if len(shapes) != 1:
        raise ValueError(f"paths must be those of one take, got {len(paths)} that are not")
    return shapes.pop(), regions
