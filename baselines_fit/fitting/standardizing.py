"""The running mean and std that the policies and the critics standardise their inputs with.

They are those of all rows so far, in which a value counts as at most `INPUT_CLIP` stds from the
mean. So one outlier moves them little, and values that keep coming widen them. An input that
has not varied has a std of 1 for this too, or one outlier could hide a seldom flag for good.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..checks import Array
from ..engines.base import Engine, Predictor
from ..engines.choice import build_engine
from ..engines.inputs import Inputs, RawImages
from ..envs import spaces
from ..networks.network import Network
from ..networks.towers import Shapes
from ..optimizers.context import Context, State
from ..parallel.group import Group, gather
from ..stats.moments import Moments, merged, moments_of
from ..stats.normalization import constants_of, input_scale, normalize_into
from ..storage.migrations.states import former_shapes
from .learner import Learner

INPUT_CLIP = 30.0  # At 10, gusts on one step in 200 would all look alike.
# A rare state would otherwise saturate the units, and Taxi would be learned slowly.
_LEAST_ONE_HOT_STD = 0.3
STATISTICS = ("x_mean", "x_std", "x_var", "x_count", "x_clip", "x_one_hot_std")
# A large batch is added in parts, or the gusts in a log that is fitted once would stay clipped.
_PART_ROWS = 1024
_MOST_PARTS = 16


@dataclass(frozen=True, kw_only=True)
class StandardizedLearner(Learner):
    """A float32 network on the standardised observations of a space."""

    space: spaces.Space
    shapes: Shapes | None = None  # How the network reads an observation, if not by its own parts.

    @abstractmethod
    def network_for(self, shapes: Shapes) -> Network:
        """Return the network for observations whose parts have these shapes."""

    @cached_property
    def network(self) -> Network:
        return self.network_for(self.shapes or spaces.part_shapes(self.space))

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    @cached_property
    def observed(self) -> int:
        """The width of a flat observation."""
        return spaces.width_of(self.space)

    def matching(self, state: Mapping[str, Any]) -> Self:
        """A stored model keeps its network, which only the number of its weights shows."""
        own = spaces.part_shapes(self.space)
        readings: list[Shapes] = [own, *former_shapes(own)]
        learners = (replace(self, shapes=shapes) for shapes in readings)
        size = np.shape(state.get("params", ()))[-1:]
        return next((each for each in learners if size == (each.network.size,)), self)

    def initial_statistics(self) -> State:
        return {
            "x_mean": np.zeros((1, self.observed)),
            "x_std": np.ones((1, self.observed)),
            "x_var": np.zeros((1, self.observed)),
            "x_count": np.zeros(()),
            # A stored model keeps the two that it was trained with.
            "x_clip": np.array(INPUT_CLIP),
            "x_one_hot_std": np.array(_LEAST_ONE_HOT_STD),
        }

    def standardized(self, state: State, observations: Array) -> Inputs:
        """Return flat observations as a batch's ``inputs``."""
        constants = state["x_mean"], state["x_std"], float(state["x_clip"])
        if self.network.image is not None:
            return RawImages(observations, *constants)
        return normalize_into(np.empty(observations.shape, np.float32), observations, *constants)

    def predictor(self, state: State, threads: int) -> Predictor:
        clip = float(state["x_clip"])
        return self.engine.predictor(state["params"], constants_of(state), clip, threads)

    def with_observations_seen(self, state: State, observations: Array, context: Context) -> State:
        """Add the group's observations to the statistics."""
        group, rounding, images = context.group, context.rounding, self.network.channels
        seen = Moments(state["x_mean"][0], state["x_var"][0], float(state["x_count"]))
        usual = seen if seen.weight else _by_channel(images, _robust_moments(observations, group))
        parts = int(np.clip(group.allreduce(len(observations)) // _PART_ROWS, 1, _MOST_PARTS))
        for part in range(parts):
            rows = _winsorized(observations[part::parts], usual, rounding)
            usual = seen = merged(seen, _by_channel(images, moments_of(rows, group)))
        least_std = state["x_one_hot_std"] * spaces.one_hot_columns(self.space)
        return {
            **state,
            "x_mean": seen.mean[None],
            "x_std": np.maximum(input_scale(seen.mean, seen.var, rounding), least_std)[None],
            "x_var": seen.var[None],
            "x_count": np.array(seen.weight),
        }


def _winsorized(rows: Array, usual: Moments, rounding: float) -> Array:
    if rows.itemsize == 1:  # A byte is never far out, and an image would be copied as floats.
        return rows
    reach = INPUT_CLIP * input_scale(usual.mean, usual.var, rounding)
    return np.clip(rows, usual.mean - reach, usual.mean + reach)


def _robust_moments(observations: Array, group: Group) -> Moments:
    """Take the first batch's mean and std from its median and its outer deciles."""
    own = np.full((3, observations.shape[1]), np.nan)
    if len(observations):
        sample = observations[:: max(1, len(observations) // _PART_ROWS)]
        tenth = min(-(-len(sample) // 10), (len(sample) - 1) // 2)
        own = np.sort(sample, axis=0)[[tenth, len(sample) // 2, -1 - tenth]].astype(np.float64)
    low, median, high = np.nanmedian(gather(group, own), axis=0)
    return Moments(median, np.square((high - low) / 2), 0)


def _by_channel(images: list[Array], moments: Moments) -> Moments:
    """Give each pixel the moments of its channel."""
    mean, var = moments.mean.copy(), moments.var.copy()
    for channels in images:
        var[channels] = (var[channels].mean(axis=1) + mean[channels].var(axis=1))[:, None]
        mean[channels] = mean[channels].mean(axis=1, keepdims=True)
    return Moments(mean, var, moments.weight)
