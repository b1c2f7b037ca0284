"""The running statistics that the policy and the critic standardise their inputs with.

They are the mean and the variance of all rows so far, but for three kinds of accident.

- An outlier: a value far beyond the others is left out.
- An input that wakes up: a batch with many clipped values is held back, since it may be a passing
  fault. If such batches keep coming, the statistics jump to them.
- A fault that was believed: the statistics give way to later rows that are far narrower.
"""

import math

import numpy as np

from ..checks import Array
from ..deferred import deferred_kernel
from ..engines.inputs import Inputs, RawImages
from ..networks.network import Network
from ..optimizers.context import Context, State
from ..parallel.group import Group, gather
from ..stats.moments import Moments, centred_sums, kernel_ready, merged, moments_from, moments_of
from ..stats.normalization import constants_of, input_scale, normalize_into
from .rewriting import preserve_outputs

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


def standardized(state: State, network: Network, observations: Array) -> Inputs:
    """Return the observations as a batch's ``inputs``."""
    constants = state["x_mean"], state["x_std"], INPUT_CLIP
    if network.image is not None:
        return RawImages(observations, *constants)
    return normalize_into(np.empty(observations.shape, np.float32), observations, *constants)


def with_inputs_seen(
    state: State, network: Network, observations: Array, context: Context
) -> State:
    """Add the group's observations to the statistics, and keep the network's outputs in place.

    The weights that do so have a bound. An input that has left its old scale, by more than that
    allows for, keeps its weights as they are. While most of its rows are still at the old scale,
    the outputs there matter more.
    """
    updated, has_left = with_statistics_of(state, network.channels, observations, context)
    if state["x_count"] == 0:  # The first weights were drawn for standardised inputs, so they stay.
        return updated

    arrays = network.split(state["params"].astype(np.float64))
    most_growth = np.ones(network.inputs)
    for first, columns in network.first_layers:
        sizes = np.sqrt(np.square(arrays[first]).mean(axis=1))
        most_growth[columns] = np.maximum(_MOST_WEIGHT / sizes, 1)

    old = constants_of(state)
    new = constants_of(updated)
    least_std = new.x_std / most_growth
    kept = has_left & (old.x_std < least_std)
    old = old._replace(
        x_mean=np.where(kept, new.x_mean, old.x_mean),
        x_std=np.where(kept, new.x_std, np.maximum(old.x_std, least_std)),
    )
    return {**updated, "params": preserve_outputs(network, state["params"], old, new)}


def with_statistics_of(
    state: State, images: list[Array], observations: Array, context: Context
) -> tuple[State, Array]:
    """Add the group's observations to the statistics. Say which inputs have left their scale.

    ``images`` are a network's `channels`, within each of which the inputs share their statistics.
    """
    group, rounding = context.group, context.rounding
    is_first = state["x_count"] == 0
    seen = Moments(state["x_mean"], state["x_var"], state["x_weight"])
    usual = _bulk(images, observations, group) if is_first else seen
    # An input that has never varied has nothing to be judged by.
    varies = np.sqrt(usual.var) > rounding * np.abs(usual.mean)
    unit = np.where(varies, np.sqrt(usual.var), np.inf)

    counts = np.zeros(observations.shape[1] + 1)
    counts[-1] = len(observations)
    if observations.itemsize > 1:  # A byte cannot be absurd, and images would take long to check.
        _count_beyond(
            kernel_ready(observations), usual.mean.flatten(), INPUT_CLIP * unit[0], counts
        )
    counts = group.allreduce(counts)
    clipped = counts[:-1] / counts[-1]
    for channels in images:
        clipped[channels] = clipped[channels].mean(axis=1, keepdims=True)
    surging = (clipped > _MOST_CLIPPED) & ~is_first
    surges = _SURGE_MEMORY * state["x_surges"] + surging
    woken = surges >= _LASTING_SURGE

    reach = np.where(woken | (clipped == 0), np.inf, _OUTLIER * unit)
    if np.isfinite(reach).any():
        batch = _moments_within(observations, usual.mean, reach, group)
    else:
        batch = moments_of(observations, group)
    if images:
        batch = _by_channel(images, batch)
    # A long past would keep the scale of an input that has just woken far too small.
    past = np.where(woken | ~varies, np.minimum(seen.weight, batch.weight), seen.weight)
    moments = np.where(surging & ~woken, seen, merged(seen._replace(weight=past), batch))
    moments, narrow = _with_faults_forgotten(Moments(*moments), state["x_narrow"], batch, rounding)
    mean, var, weight = moments

    updated = {
        **state,
        "x_mean": mean,
        "x_std": input_scale(mean, var, rounding),
        "x_var": var,
        "x_count": np.asarray(state["x_count"] + batch.weight),
        "x_weight": weight,
        "x_surges": np.where(woken, 0, surges),
        "x_narrow": narrow,
    }
    return updated, woken & (clipped > 0.5)


def _with_faults_forgotten(
    moments: Moments, earlier: Array, batch: Moments, rounding: float
) -> tuple[Array, Array]:
    """Return the statistics, and the moments of the latest rows while those are far narrower."""
    latest = merged(Moments(*earlier), batch)
    mean, var, weight = narrow = np.where(_NARROWER**2 * latest.var < moments.var, latest, 0)
    # A flag that is seldom raised is constant for long stretches, and keeps its scale.
    varies = np.sqrt(var) > rounding * np.abs(mean)
    prevails = varies & (weight >= _NARROW_SHARE * moments.weight)
    return np.where(prevails, narrow, moments), np.where(prevails, 0, narrow)


def _bulk(images: list[Array], observations: Array, group: Group) -> Moments:
    """Return a centre and a spread for the first batch, which no tenth of its rows can move."""
    sample = observations[:: max(1, len(observations) // _SAMPLE_ROWS)].astype(np.float64)
    own = np.full((3, sample.shape[1]), np.nan)
    if len(sample):
        trimmed = min(math.ceil(len(sample) / 10), (len(sample) - 1) // 2)
        own = np.sort(sample, axis=0)[[trimmed, len(sample) // 2, -1 - trimmed]]
    ranks = gather(group, own)
    low, middle, high = np.median(ranks[~np.isnan(ranks[:, 0, 0])], axis=0)
    bulk = Moments(middle, np.square((high - low) / 2), 0)
    mean, var, _ = _by_channel(images, bulk)
    return Moments(mean[None], var[None], 0)


def _by_channel(images: list[Array], moments: Moments) -> Moments:
    """Give each pixel the moments of its channel."""
    mean, var = moments.mean.copy(), moments.var.copy()
    for channels in images:
        var[channels] = (var[channels].mean(axis=1) + mean[channels].var(axis=1))[:, None]
        mean[channels] = mean[channels].mean(axis=1, keepdims=True)
    return Moments(mean, var, moments.weight)


@deferred_kernel
def _count_beyond(rows: Array, centre: Array, reach: Array, counts: Array) -> None:
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            counts[column] += abs(rows[row, column] - centre[column]) > reach[column]


def _moments_within(observations: Array, middle: Array, reach: Array, group: Group) -> Moments:
    """Return the group's moments, in which a value beyond the reach counts as the middle."""
    # A few rows at a time become float64.
    chunks = np.array_split(observations, 1 + observations.size // _CHUNK_VALUES)

    def sums_about(centre: Array) -> Array:
        within = (np.where(np.abs(chunk - middle) > reach, middle, chunk) for chunk in chunks)
        return np.sum([centred_sums(chunk, centre) for chunk in within], axis=0)

    return moments_from(sums_about, observations.shape[1], group)
