"""What all optimisers share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from ..checks import Array
from .context import State
from .objective import Objective


class DivergedError(ArithmeticError):
    """A batch of finite rows failed. Every rank raises it together."""


class Optimizer(ABC):
    """The frozen settings of an algorithm.

    A model keeps the algorithm's state, so two models can share one optimiser. The model calls
    the methods below; a user only builds an optimiser and passes it as ``optimizer``.
    """

    # Optimisers of one kind can go on from each other's state.
    kind: ClassVar[str]
    # This is True where a trust region is needed, and False where one is refused.
    trust_region: ClassVar[bool | None] = None

    @property
    def reads_in_order(self) -> bool:
        """Whether the rows are read in order, because they are too many to shuffle or to copy."""
        return False

    def initial_state(self, size: int, dtype: str) -> State:
        """Return the entries that carry over between fits, for ``size`` trainable parameters."""
        return {}

    @abstractmethod
    def minimize(self, objective: Objective, state: State) -> tuple[Array, State]:
        """Lower one batch's objective, and return the new trainable parameters and its own entries.

        The parameters are the objective's origin if no step was allowed.
        """

    def _check(self, name: str, check: Any, *bounds: Any, **options: Any) -> None:
        """Replace a field of the frozen dataclass with its checked value."""
        value = check(name, getattr(self, name), *bounds, **options)
        object.__setattr__(self, name, value)


def all_finite(value: float, gradient: Array) -> bool:
    return bool(np.isfinite(value) and np.isfinite(gradient).all())


def require_finite(value: float, gradient: Array) -> None:
    if not all_finite(value, gradient):
        raise DivergedError("the loss or its gradient was not finite at the start")
