"""A running mean and variance, which a group can keep in step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks, symbolic
from ..checks import Array, frozen
from ..parallel.group import Group, announcing_errors, checked_group, gather, gather_json
from ..storage.state_dicts import checked_state
from .moments import Moments, merged, moments_of, pooled

_NAMES = ("mean", "var", "count")


def checked_batch(name: str, batch: Any, shape: tuple[int, ...]) -> Moments:
    """The moments of finite rows of this shape."""
    batch = checks.numeric(name, batch)
    if batch.shape != (0,) and (batch.ndim == 0 or batch.shape[1:] != shape):
        raise ValueError(f"{name} must have shape {('N', *shape)}, got {batch.shape}")
    if not (finite := np.isfinite(batch)).all():
        where = tuple(np.argwhere(~finite)[0].tolist())
        raise ValueError(f"{name} has {batch[where]} at {where}; the statistics are unchanged")
    mean, var, count = moments_of(batch.reshape(len(batch), math.prod(shape)))
    return Moments(mean.reshape(shape), var.reshape(shape), count)


def require_valid(moments: Moments) -> Moments:
    mean, var, count = moments
    if not (np.isfinite(mean).all() and np.isfinite(var).all() and math.isfinite(count)):
        raise ValueError("the mean, variance or count would not be finite; they are unchanged")
    if count < 0 or (var < 0).any():
        raise ValueError("a variance or count is negative; the statistics are unchanged")
    return moments


class RunningMeanStd:
    """``mean``, ``var`` and ``count``, which start at 0, 1 and ``epsilon``."""

    _fresh: Moments  # The rows since the last sync or load.

    def __init__(self, epsilon: float = 1e-4, shape: Any = ()) -> None:
        self._shape = checks.shape("shape", shape)
        count = checks.number("epsilon", epsilon, closed="[")
        self._variables: dict[str, list[Any]] = {}
        self._restart(Moments(np.zeros(self._shape), np.ones(self._shape), count))

    @property
    def mean(self) -> Array:
        return self._total.mean

    @property
    def var(self) -> Array:
        return self._total.var

    @property
    def count(self) -> float:
        return self._total.weight

    def update(self, batch: Any) -> None:
        """Add rows of shape (N, *shape). A value that is not finite is an error."""
        self._add(checked_batch("batch", batch, self._shape))

    def update_from_moments(self, mean: Any, var: Any, count: float) -> None:
        """Add rows of which only the moments are known."""
        given = checked_state({"mean": mean, "var": var}, {"mean": self.mean, "var": self.var})
        self._add(
            require_valid(
                Moments(given["mean"], given["var"], checks.number("count", count, closed="["))
            )
        )

    def sync(self, group: Group | None) -> None:
        """Add every rank's rows since its last sync or load, to what rank 0 had then."""
        group = checked_group(group)
        with announcing_errors(group):
            sizes = gather(group, math.prod(self._shape))
            if same := (sizes == sizes[0]).all():
                mean, var, count = self._agreed
                flat = group.broadcast(np.concatenate([mean, var, count], axis=None))
                mean, var = flat[:-1].reshape(2, *self._shape)
                agreed = Moments(mean, var, float(flat[-1]))
                total = merged(agreed, pooled(self._fresh, group))
            else:
                shapes = gather_json(group, self._shape)
        if not same:
            raise ValueError(f"the ranks' statistics differ in shape: {shapes}")
        self._restart(require_valid(total))

    def shared_variables(self, engine: str = "pytensor") -> tuple[Any, Any, Any]:
        """The mean, variance and count as shared variables, which follow every change."""
        checks.choice("engine", engine, ("pytensor", "theano"))
        if engine not in self._variables:
            self._variables[engine] = list(map(symbolic.load(engine).shared, self._total, _NAMES))
        mean, var, count = self._variables[engine]
        return mean, var, count

    def state_dict(self) -> dict[str, Array]:
        return {name: np.array(value) for name, value in zip(_NAMES, self._total, strict=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        mean, var, count = checked_state(state, self.state_dict()).values()
        self._restart(require_valid(Moments(mean, var, float(count))))

    def _add(self, batch: Moments) -> None:
        total, fresh = (require_valid(merged(m, batch)) for m in (self._total, self._fresh))
        self._fresh = fresh
        self._publish(total)

    def _restart(self, moments: Moments) -> None:
        self._agreed, self._fresh = (
            moments,
            Moments(np.zeros(self._shape), np.zeros(self._shape), 0.0),
        )
        self._publish(moments)

    def _publish(self, total: Moments) -> None:
        self._total = Moments(frozen(total.mean), frozen(total.var), float(total.weight))
        for variables in self._variables.values():
            for variable, value in zip(variables, self._total, strict=True):
                variable.set_value(np.array(value))

    def __getstate__(self) -> dict[str, Any]:
        """Plain arrays, with the rows that still await a sync."""
        return {
            "total": tuple(self._total),
            "agreed": tuple(self._agreed),
            "fresh": tuple(self._fresh),
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._shape, self._variables = np.shape(state["total"][0]), {}
        self._agreed, self._fresh = Moments(*state["agreed"]), Moments(*state["fresh"])
        self._publish(Moments(*state["total"]))
