"""The running statistics that the policy and the critic standardise their inputs with.

They are the mean and the variance of all rows so far, but for three kinds of accident.

- An outlier: a value far beyond the others is left out.
- An input that wakes up: a batch with many clipped values is held back, since it may be a passing
  fault. If such batches keep coming, the statistics jump to them.
- A fault that was believed: the statistics give way to later rows that are far narrower.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..checks import Array
from ..networks.network import Network
from ..parallel.group import Group, gather
from ..stats.moments import Moments, column_moments, merged
from ..stats.normalization import input_scale
from .learner import State
from .optimization import constants_of
from .rewriting import first_layer_columns, input_moments, preserve_outputs

INPUT_CLIP = 10.0  # In standard deviations, as is the next.
_OUTLIER = 100.0
_MOST_CLIPPED = 0.05  # With true statistics, at most a hundredth of the rows can be clipped.
_SURGE_MEMORY = 0.9
_LASTING_SURGE = 2.5  # Three batches in short order reach it. One fault may span two.
_NARROWER = 100.0
_NARROW_SHARE = 0.75  # This share of all rows must have been narrow.
_MOST_WEIGHT = 4.0  # An input's weights saturate the first layer above this root mean square.
_SAMPLE_ROWS = 256
_CHUNK_VALUES = 2**18


def initial_statistics(inputs: int) -> State:
    return {
        "x_mean": np.zeros((1, inputs)),
        "x_std": np.ones((1, inputs)),
        "x_var": np.zeros((1, inputs)),
        "x_count": np.zeros(()),
        "x_weight": np.zeros((1, inputs)),  # The rows that each input's statistics count as.
        "x_surges": np.zeros((1, inputs)),  # A fading count of the batches that were held back.
        "x_narrow": np.zeros((3, 1, inputs)),  # The moments of the rows since the last wide batch.
    }


def with_inputs_seen(
    state: State, network: Network, observations: Array, epsilon: float, group: Group
) -> State:
    """Add the group's observations to the statistics, and keep the network's outputs in place."""
    is_first = state["x_count"] == 0
    seen = Moments(state["x_mean"], state["x_var"], state["x_weight"])
    usual = _bulk(network, observations, group) if is_first else seen
    # An input that has never varied has nothing to be judged by.
    varies = np.sqrt(usual.var) > epsilon * np.abs(usual.mean)
    unit = np.where(varies, np.sqrt(usual.var), np.inf)

    clipped = _share_beyond(network, observations, usual.mean, INPUT_CLIP * unit, group)
    surging = (clipped > _MOST_CLIPPED) & ~is_first
    surges = _SURGE_MEMORY * state["x_surges"] + surging
    woken = surges >= _LASTING_SURGE
    reach = np.where(woken | (clipped == 0), np.inf, _OUTLIER * unit)
    batch = input_moments(network, _moments_within(observations, usual.mean, reach, group))

    # A long past would keep the scale of an input that has just woken far too small.
    past = np.where(woken | ~varies, np.minimum(seen.weight, batch.weight), seen.weight)
    moments = _where(surging & ~woken, seen, merged(seen._replace(weight=past), batch))
    moments, narrow = _with_faults_forgotten(moments, Moments(*state["x_narrow"]), batch, epsilon)
    updated = {
        **state,
        "x_mean": moments.mean,
        "x_std": input_scale(moments.mean, moments.var, epsilon),
        "x_var": moments.var,
        "x_count": np.asarray(state["x_count"] + batch.weight),
        "x_weight": np.asarray(moments.weight),
        "x_surges": np.where(woken, 0, surges),
        "x_narrow": np.array(narrow),
    }
    if is_first:  # The first weights were drawn for standardised inputs, so they stay.
        return updated
    has_left = woken & (clipped > 0.5)
    return {**updated, "params": _rewritten(network, state, updated, has_left)}


def _with_faults_forgotten(
    moments: Moments, narrow: Moments, batch: Moments, epsilon: float
) -> tuple[Moments, Moments]:
    """Return the statistics, and the moments of the latest rows while those are far narrower."""
    narrow = merged(narrow, batch)
    nothing = Moments(*np.zeros((3, *narrow.mean.shape)))
    narrow = _where(_NARROWER**2 * narrow.var < moments.var, narrow, nothing)
    # A flag that is seldom raised is constant for long stretches, and keeps its scale.
    varies = np.sqrt(narrow.var) > epsilon * np.abs(narrow.mean)
    prevails = varies & (narrow.weight >= _NARROW_SHARE * moments.weight)
    return _where(prevails, narrow, moments), _where(prevails, nothing, narrow)


def _rewritten(network: Network, state: State, updated: State, has_left: Array) -> Array:
    """Return weights that give the same outputs under the new statistics, within their bound.

    An input that ``has_left`` its old scale, by more than the bound allows for, keeps its weights
    as they are. While most of its rows are still at the old scale, the outputs there matter more.
    """
    weights = network.split(state["params"].astype(np.float64))[0]
    sizes = np.sqrt(np.square(weights).mean(axis=1))
    most_growth = np.ones(network.inputs)
    most_growth[first_layer_columns(network)] = np.maximum(_MOST_WEIGHT / sizes, 1)

    old = constants_of(state)
    new = constants_of(updated)
    least_std = new.x_std / most_growth
    kept = has_left & (old.x_std < least_std)
    old = old._replace(
        x_mean=np.where(kept, new.x_mean, old.x_mean),
        x_std=np.where(kept, new.x_std, np.maximum(old.x_std, least_std)),
    )
    return preserve_outputs(network, state["params"], old, new)


def _bulk(network: Network, observations: Array, group: Group) -> Moments:
    """Return a centre and a spread for the first batch, which no tenth of its rows can move."""
    sample = observations[:: max(1, len(observations) // _SAMPLE_ROWS)].astype(np.float64)
    own = np.full((3, network.inputs), np.nan)
    if len(sample):
        trimmed = min(math.ceil(len(sample) / 10), (len(sample) - 1) // 2)
        own = np.sort(sample, axis=0)[[trimmed, len(sample) // 2, -1 - trimmed]]
    ranks = gather(group, own)
    low, middle, high = np.median(ranks[~np.isnan(ranks[:, 0, 0])], axis=0)
    mean, var, _ = input_moments(network, Moments(middle, np.square((high - low) / 2), 0))
    return Moments(mean[None], var[None], 0)


def _share_beyond(
    network: Network, observations: Array, centre: Array, reach: Array, group: Group
) -> Array:
    """Return the share of each input's values, or of its channel's, that is beyond the reach."""
    counts = np.zeros(network.inputs + 1)
    counts[-1] = len(observations)
    if observations.itemsize > 1:  # A byte cannot be absurd, and images would take long to check.
        for chunk in _chunks(observations):
            beyond = np.abs(chunk - centre) > reach
            if beyond.any():
                counts[:-1] += beyond.sum(axis=0)
    counts = group.allreduce(counts)
    shares = counts[:-1] / counts[-1]
    return input_moments(network, Moments(shares, np.zeros_like(shares), 0)).mean[None]


def _moments_within(observations: Array, centre: Array, reach: Array, group: Group) -> Moments:
    """Return the group's moments, in which a value beyond the reach counts as the centre."""
    is_bounded = np.isfinite(reach).any()

    def chunks() -> Iterator[tuple[tuple[Array], None]]:
        for chunk in _chunks(observations):
            if is_bounded:
                chunk = np.where(np.abs(chunk - centre) > reach, centre, chunk)
            yield (chunk,), None

    return column_moments(chunks, observations.shape[1], group)


def _chunks(rows: Array) -> Iterator[Array]:
    """A few rows at a time, since they become float64."""
    step = max(1, _CHUNK_VALUES // rows.shape[1])
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _where(condition: Array, first: Moments, second: Moments) -> Moments:
    return Moments(*(np.where(condition, *pair) for pair in zip(first, second, strict=True)))
