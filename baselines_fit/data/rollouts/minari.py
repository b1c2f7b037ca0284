"""Reads a Minari data set as paths, through Minari's own library."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path as FilePath
from typing import Any

from ...envs.nested import map_nested
from ...storage.files import OverLimitError, require_within
from ..path import Path

_DATASET_ID = re.compile(r"[\w/-]+-v\d+")


def minari_folder(source: FilePath) -> FilePath | None:
    """Return the data folder of the data set that this names, or None if it names none.

    It may be the data set's folder, its data folder or file, or the id of one in Minari's store.
    """
    if source.is_dir():
        for folder in (source, source / "data"):
            if (folder / "metadata.json").is_file():
                return folder
        raise ValueError(
            f"{source} is a folder, and not a Minari data set: it has no metadata.json"
        )
    if source.name == "main_data.hdf5" and source.with_name("metadata.json").is_file():
        return source.parent
    if source.exists() or source.is_absolute() or not _DATASET_ID.fullmatch(source.as_posix()):
        return None
    _require_minari(source)
    from minari.storage.datasets_root_dir import get_dataset_path

    folder = get_dataset_path(source.as_posix()) / "data"
    if not folder.is_dir():
        raise ValueError(
            f"{source} is neither a file nor a data set in Minari's store; "
            f"minari download {source.as_posix()} fetches one"
        )
    return folder


def _require_minari(source: FilePath) -> None:
    if find_spec("minari") is None:
        raise ValueError(
            f"{source} is taken for a Minari data set, which needs the extra: "
            'pip install ".[offline]" in a clone'
        )


@contextmanager
def _opened(folder: FilePath) -> Iterator[Any]:
    _require_minari(folder)
    import minari

    try:
        # Minari would learn missing spaces from the environment, and so import what the file names.
        described = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= set(described):
            raise ValueError("its metadata.json lacks an observation_space or an action_space")
        yield minari.MinariDataset(folder)
    except OverLimitError:
        raise
    except (ValueError, TypeError, LookupError, AssertionError, OSError, ImportError) as error:
        raise ValueError(f"Minari cannot read {folder}: {error!r}") from None


def minari_space(folder: FilePath) -> Any:
    """Return the data set's observation space."""
    with _opened(folder) as dataset:
        return dataset.observation_space


def read_minari(folder: FilePath, max_bytes: int) -> list[Path]:
    """Return a path for each episode. Its infos are left out."""
    with _opened(folder) as dataset:
        spaces = (dataset.observation_space, dataset.action_space)
        step_bytes = 8 + sum(map(_bytes_of, spaces))  # A reward has eight bytes.
        require_within(folder, int(dataset.total_steps) * step_bytes, max_bytes)
        return [_path(episode) for episode in dataset.iterate_episodes() if len(episode.rewards)]


def _bytes_of(space: Any) -> int:
    parts = getattr(space, "spaces", None)
    if parts is None:
        return math.prod(space.shape or ()) * space.dtype.itemsize
    return sum(map(_bytes_of, parts.values() if isinstance(parts, dict) else parts))


def _path(episode: Any) -> Path:
    """An episode has one more observation than steps: the one that it ended in."""
    return {
        "observations": map_nested(lambda array: array[:-1], episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminated": bool(episode.terminations[-1]),
        "final_observation": map_nested(lambda array: array[-1], episode.observations),
    }
