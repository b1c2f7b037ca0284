"""A running mean and variance, which a group can keep in step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array, frozen
from ..compiling import symbolic
from ..parallel.group import Group, announcing_errors, checked_group, gather, gather_json
from ..storage.state_dicts import checked_state
from .moments import Moments, merged, moments_of, pooled

_NAMES = ("mean", "var", "count")


def checked_batch(name: str, batch: Any, shape: tuple[int, ...]) -> Moments:
    """Return the moments of a batch, whose rows must be finite and of this shape."""
    batch = checks.numeric(name, batch)
    if batch.shape != (0,) and (batch.ndim == 0 or batch.shape[1:] != shape):
        raise ValueError(f"{name} must have shape {('N', *shape)}, got {batch.shape}")
    finite = np.isfinite(batch)
    if not finite.all():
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
    """The running mean and variance of batches of rows.

    ``mean``, ``var`` and ``count`` start at 0, 1 and ``epsilon``. A value that is not finite is
    a ValueError, and changes nothing. In a group, `sync` adds up the rows of all ranks.

    Args:
        epsilon: The number of rows that the initial mean and variance count as.
        shape: The shape of one row.
    """

    _agreed: Moments  # These are the moments as of the last sync or load.
    _fresh: Moments  # These are of the rows that were added since.
    _total: Moments  # These are of both together.

    def __init__(self, epsilon: float = 1e-4, shape: Any = ()) -> None:
        self._shape = checks.shape("shape", shape)
        count = checks.number("epsilon", epsilon, closed="[")
        self._variables: dict[str, list[Any]] = {}
        self._restart(Moments(np.zeros(self._shape), np.ones(self._shape), count))

    @property
    def mean(self) -> Array:
        """The mean of the rows so far, as a read-only array in the shape of one row."""
        return self._total.mean

    @property
    def var(self) -> Array:
        """The population variance of the rows so far, as a read-only array like ``mean``."""
        return self._total.var

    @property
    def count(self) -> float:
        """The number of rows so far, plus ``epsilon``."""
        return self._total.weight

    def update(self, batch: Any) -> None:
        """Add rows of shape (N, *shape). A value that is not finite is an error."""
        self._add(checked_batch("batch", batch, self._shape))

    def update_from_moments(self, mean: Any, var: Any, count: float) -> None:
        """Add ``count`` rows of which only the mean and the population variance are known."""
        given = checked_state({"mean": mean, "var": var}, {"mean": self.mean, "var": self.var})
        count = checks.number("count", count, closed="[")
        self._add(require_valid(Moments(given["mean"], given["var"], count)))

    def sync(self, group: Group | None) -> None:
        """Give every rank of the group the same statistics. All of them must call this.

        The result is what rank 0 had at its last sync or load, with every rank's rows since.
        """
        group = checked_group(group)
        with announcing_errors(group):
            sizes = gather(group, math.prod(self._shape))
            same_size = (sizes == sizes[0]).all()
            if same_size:
                agreed = self._agreed_on_rank_zero(group)
                total = merged(agreed, pooled(self._fresh, group))
            else:
                shapes = gather_json(group, self._shape)
        # Every rank raises this, and outside the block it does not break the group.
        if not same_size:
            raise ValueError(f"the ranks' statistics differ in shape: {shapes}")
        self._restart(require_valid(total))

    def shared_variables(self, engine: str = "pytensor") -> tuple[Any, Any, Any]:
        """Return the mean, variance and count as graph variables, which follow every change.

        ``engine`` names the library whose shared variables they are: "pytensor" or "theano".
        """
        checks.choice("engine", engine, ("pytensor", "theano"))
        if engine not in self._variables:
            library = symbolic.load(engine)
            self._variables[engine] = [
                library.shared(value, name) for value, name in zip(self._total, _NAMES, strict=True)
            ]
        mean, var, count = self._variables[engine]
        return mean, var, count

    def state_dict(self) -> dict[str, Array]:
        """Return copies of ``mean``, ``var`` and ``count``, as a dict of arrays."""
        return {name: np.array(value) for name, value in zip(_NAMES, self._total, strict=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the statistics with those that `state_dict` gave, for rows of the same shape."""
        mean, var, count = checked_state(state, self.state_dict()).values()
        self._restart(require_valid(Moments(mean, var, float(count))))

    def _agreed_on_rank_zero(self, group: Group) -> Moments:
        mean, var, count = self._agreed
        flat = group.broadcast(np.concatenate([mean, var, count], axis=None))
        mean, var = flat[:-1].reshape(2, *self._shape)
        return Moments(mean, var, float(flat[-1]))

    def _add(self, batch: Moments) -> None:
        # Both are checked before either is kept, so that an error changes nothing.
        total = require_valid(merged(self._total, batch))
        fresh = require_valid(merged(self._fresh, batch))
        self._fresh = fresh
        self._publish(total)

    def _restart(self, moments: Moments) -> None:
        self._agreed = moments
        self._fresh = Moments(np.zeros(self._shape), np.zeros(self._shape), 0.0)
        self._publish(moments)

    def _publish(self, total: Moments) -> None:
        self._total = Moments(frozen(total.mean), frozen(total.var), float(total.weight))
        for variables in self._variables.values():
            for variable, value in zip(variables, self._total, strict=True):
                variable.set_value(np.array(value))

    def __getstate__(self) -> dict[str, Any]:
        """Give plain arrays, and keep apart the rows that still await a sync."""
        return {
            "total": tuple(self._total),
            "agreed": tuple(self._agreed),
            "fresh": tuple(self._fresh),
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        total = Moments(*state["total"])
        self._shape = np.shape(total.mean)
        self._variables = {}
        self._agreed = Moments(*state["agreed"])
        self._fresh = Moments(*state["fresh"])
        self._publish(total)
