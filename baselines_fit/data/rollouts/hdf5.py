"""Reads the arrays of an HDF5 file, such as one of D4RL's."""

from pathlib import Path
from typing import Any

from ...checks import Array
from ...storage.files import require_within

SUFFIXES = (".hdf5", ".h5", ".hdf")


def read_hdf5(file: Path, max_bytes: int) -> dict[str, Array]:
    """Return the file's arrays of numbers by their paths, such as ``infos/qpos``."""
    try:
        import h5py
    except ImportError:
        raise ValueError(
            f'{file} is HDF5, which needs the extra: pip install ".[offline]" in a clone'
        ) from None

    found = {}

    def note(name: str, item: Any) -> None:
        # D4RL keeps the weights of the policy that collected the data under metadata.
        is_array = isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "fiub"
        if is_array and not name.startswith("metadata/"):
            if item.external or item.is_virtual:
                raise ValueError(f"{file}: {name!r} lies in other files, which are never opened")
            found[name] = item

    with file.open("rb") as stream:
        try:
            with h5py.File(stream, "r") as archive:
                archive.visititems(note)
                require_within(file, sum(item.nbytes for item in found.values()), max_bytes)
                return {name: item[()] for name, item in found.items()}
        except (OSError, RuntimeError, KeyError, OverflowError) as error:
            raise ValueError(f"{file} is damaged, or is not HDF5: {error}") from None
