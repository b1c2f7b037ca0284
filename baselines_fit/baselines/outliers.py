"""The one rule for extreme rewards: an outlier is kept from the targets until it has recurred.

One false reward of -1e6 would spoil the values for dozens of fits, and a replay buffer's for good.
A rare crash looks the same at first, but comes again in another episode.

The state has a histogram of the rewards by their power of ten. Wherever the sizes jump by over
`OUTLIER` times, it falls into clusters. The highest cluster that two episodes have reached is
accepted, with all below it. Until there is one, it is the cluster with the most steps.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..checks import Array
from ..errors import warn
from ..optimizers.context import State
from ..parallel.group import Group, gather

OUTLIER = 100.0
# Steps of one episode that lie so far apart count as two episodes', since some tasks never end.
APART = 1000
_RANK_TIME = 2.0**45  # This keeps the ranks' times apart.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_EDGES = 10.0 ** np.arange(-20, 21)  # Rewards below the first count as 0.


_FAR = 1000.0  # In stds.

_LEAST_FAR = 1e4  # In the input's own units, since a seldom contact force may be many more stds.

Place = Callable[[int], str]  # It says where the caller has a row.


def initial_histogram(heads: int) -> State:
    """Each bin has its steps, and the least and the greatest of their rewards and times."""
    shape = (heads, len(_EDGES) + 1)
    return {
        "rewards.counts": np.zeros(shape),
        "rewards.least": np.zeros((2, *shape)),
        "rewards.greatest": np.zeros((2, *shape)),
    }


def with_rewards_seen(state: State, rewards: Array, times: Array, group: Group) -> State:
    """Add finite rewards, with a column for each head. The ``times`` are those of `Episodes`."""
    counts = state["rewards.counts"]
    bins = np.arange(len(counts)), np.searchsorted(_EDGES, np.abs(rewards))
    times = times[:, None] + _RANK_TIME * group.rank
    # These are the counts, the least reward and time, and the greatest, for one exchange.
    own = np.zeros((5, *counts.shape))
    own[1:3], own[3:] = np.inf, -np.inf
    np.add.at(own[0], bins, 1)
    for entry, values in enumerate([rewards, times]):
        np.minimum.at(own[1 + entry], bins, values)
        np.maximum.at(own[3 + entry], bins, values)

    return _with_histograms(state, gather(group, own))


def histogram_in(state: State) -> State:
    return {name: state[name] for name in initial_histogram(1)}


def with_histogram_added(state: State, other: State) -> State:
    """Add the rewards that another critic has seen."""
    counts = other["rewards.counts"]
    least = np.where(counts > 0, other["rewards.least"], np.inf)
    greatest = np.where(counts > 0, other["rewards.greatest"], -np.inf)
    return _with_histograms(state, np.concatenate([counts[None], least, greatest])[None])


def _with_histograms(state: State, ranks: Array) -> State:
    counts = state["rewards.counts"]
    least = np.where(counts > 0, state["rewards.least"], np.inf)
    greatest = np.where(counts > 0, state["rewards.greatest"], -np.inf)
    counts = counts + ranks[:, 0].sum(axis=0)
    return {
        **state,
        "rewards.counts": counts,
        "rewards.least": np.where(counts > 0, np.minimum(least, ranks[:, 1:3].min(axis=0)), 0),
        "rewards.greatest": np.where(counts > 0, np.maximum(greatest, ranks[:, 3:].max(axis=0)), 0),
    }


def is_outlier(state: State, rewards: Array) -> Array:
    return np.abs(rewards) > OUTLIER * _size_of(*accepted_range(state))


def clipped(state: State, rewards: Array) -> Array:
    """Return the rewards for the targets: each outlier is clipped to the accepted range."""
    outliers = is_outlier(state, rewards)
    if not outliers.any():
        return rewards
    return np.where(outliers, np.clip(rewards, *accepted_range(state)), rewards)


def differ(low: Array, high: Array) -> Array:
    """Whether more than rounding parts two rewards."""
    return high - low > _ROUNDING * np.abs(high)


def largest_outlier(state: State) -> float:
    """Return the size of the largest reward that is being clipped, or 0."""
    extremes = np.hstack([state["rewards.least"][0], state["rewards.greatest"][0]]).T
    return float(np.abs(extremes[is_outlier(state, extremes)]).max(initial=0))


def accepted_range(state: State) -> Array:
    """Return each head's least and greatest accepted reward. Before the first, all would be."""
    counts, least, greatest = (state[f"rewards.{name}"] for name in ("counts", "least", "greatest"))
    heads = np.concatenate([counts[None], least, greatest], dtype=np.float64).swapaxes(0, 1)
    return np.transpose([_accepted(head.tobytes()) for head in heads])


@lru_cache(64)  # A fit asks many times, and this would take a fiftieth of SAC's time.
def _accepted(histogram: bytes) -> tuple[float, float]:
    rows = np.frombuffer(histogram).reshape(5, -1)
    counts, lows, first_times, highs, last_times = rows[:, rows[0] > 0]
    if len(counts) == 0:
        return -np.inf, np.inf

    sizes = _size_of(lows, highs)
    starts = np.flatnonzero(np.append(True, sizes[1:] > OUTLIER * sizes[:-1]))
    first = np.minimum.reduceat(first_times, starts)
    last = np.maximum.reduceat(last_times, starts)
    recurred = np.flatnonzero(last - first >= APART)
    cluster = recurred[-1] if len(recurred) else np.add.reduceat(counts, starts).argmax()
    stop = np.append(starts, len(counts))[cluster + 1]
    return lows[:stop].min(), highs[:stop].max()


def _size_of(low: Array, high: Array) -> Array:
    """Zeros have no size to judge by, and count as 1: a sparse task's usual prize is no outlier."""
    size = np.maximum(-low, high)
    return np.where(size > _EDGES[0], size, 1.0)


def warn_of_rewards(name: str, state: State, rewards: Array, place: Place) -> None:
    """``state`` has seen the rewards."""
    outliers = np.argwhere(is_outlier(state, rewards))
    if len(outliers):
        row, head = outliers[0]
        warn(
            f"{name}: the reward {rewards[row, head]:.6g} {_where(state, place, row)} is over "
            f"{OUTLIER:.0f} times the size of the others. The values do without it until another "
            "episode has one like it"
        )


def warn_of_observations(name: str, state: State, observations: Array, place: Place) -> None:
    """``state`` has seen the observations, or is gathering them."""
    if len(observations) == 0 or state["x_count"] == 0:
        return
    extremes = np.array([observations.min(axis=0), observations.max(axis=0)])
    distances = np.abs(extremes - state["x_mean"])
    far = np.argwhere(distances > np.maximum(_FAR * state["x_std"], _LEAST_FAR))
    if len(far):
        side, column = far[0]
        row = np.argmax(observations[:, column] == extremes[side, column])
        stds = distances[side, column] / state["x_std"][0, column]
        warn(
            f"{name}: input {column} of the observation {_where(state, place, row)} is "
            f"{extremes[side, column]:.6g}, which is {stds:.3g} stds from its mean. It is clipped "
            f"to {state['x_clip']:.0f}"
        )


def _where(state: State, place: Place, row: np.intp) -> str:
    return f"{place(int(row))} ({state['rewards.counts'][0].sum():,.0f} steps so far)"
