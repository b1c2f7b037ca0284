"""What all optimisers share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from ..checks import Array
from .objective import Objective

OptimizerState = dict[str, Array]


class NonFiniteGradientError(ArithmeticError):
    """The gradient at a batch's start was not finite. Every rank raises it together."""


class Optimizer(ABC):
    """Frozen settings; a model keeps the state, so two models can share an optimiser."""

    # Optimisers of one kind can go on from each other's state.
    kind: ClassVar[str]
    # True where a trust region is needed, False where it is refused.
    trust_region: ClassVar[bool | None] = None

    @property
    def reads_in_order(self) -> bool:
        """Whether the rows are too many to shuffle or to copy."""
        return False

    def initial_state(self, size: int, dtype: str) -> OptimizerState:
        return {}

    @abstractmethod
    def minimize(self, objective: Objective, state: OptimizerState) -> tuple[Array, OptimizerState]:
        """The new point and state. The point is the objective's origin if no step was allowed."""

    def _check(self, name: str, check: Any, *bounds: Any, **options: Any) -> None:
        object.__setattr__(self, name, check(name, getattr(self, name), *bounds, **options))


def require_finite(value: float, gradient: Array) -> None:
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        raise NonFiniteGradientError
