"""Lets lambdas and local functions reach a process that is not forked."""

import pickle
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any


@dataclass(frozen=True)
class Portable:
    """A value that is pickled as usual where it can be, and otherwise with its code.

    The usual way comes first, because it keeps a class the same class in both processes.
    """

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            data = bytes(ForkingPickler.dumps(self.value))
        except (pickle.PicklingError, AttributeError):
            import cloudpickle

            data = cloudpickle.dumps(self.value)
        return _unpickled, (data,)


def _unpickled(data: bytes) -> Portable:
    return Portable(pickle.loads(data))
