"""A network that gives a Gaussian, fitted by maximum likelihood on normalised rows."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.base import Engine, Predictor
from ..engines.choice import build_engine
from ..engines.inputs import readable_in_place
from ..engines.losses import Loss, NegativeLogLikelihood
from ..fitting.learner import Learner, Step, optimize
from ..fitting.popart import preserve_outputs, reset_std
from ..networks import gaussian
from ..networks.network import MIN_LOG_STD, Network
from ..optimizers.base import Optimizer
from ..optimizers.context import Context, State
from ..optimizers.objective import Objective
from ..stats.moments import batch_mean, batch_moments
from ..stats.normalization import Normalization, constants_of, identity, input_scale, target_scale
from .rows import normalized

_LEAST_IMAGES = 256  # A part with fewer would not repay the packing of the weights.
_LIKELIHOOD = NegativeLogLikelihood()
# A std has collapsed if it is under 1/e of its first value, and the errors are this many times it.
_COLLAPSED_Z = 3


@dataclass(frozen=True)
class GaussianLearner(Learner):
    """The learner of both regressors.

    For images, ``channels`` has a row for each channel, which lists that channel's columns.
    """

    network: Network
    engine_name: str
    dtype: str
    optimizer: Optimizer
    step_size: float | None
    normalize_inputs: bool = True
    normalize_outputs: bool = True
    clip_inputs: float | None = None
    preserve_outputs: bool = False
    batchsize: int | None = None
    subsample_factor: float = 1.0
    channels: Array | None = None
    loss: Loss = _LIKELIHOOD

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(
                "optimizer must be one of the library's, such as AdamOptimizer(), "
                f"got {self.optimizer!r}"
            )
        name = type(self.optimizer).__name__
        if self.trust_region and self.optimizer.trust_region is False:
            raise ValueError(
                f"optimizer {name} cannot keep to a trust region; "
                "pass use_trust_region=False, or use PenaltyLbfgsOptimizer"
            )
        if not self.trust_region and self.optimizer.trust_region:
            raise ValueError(f"optimizer {name} needs a trust region; pass use_trust_region=True")

    @cached_property
    def engine(self) -> Engine:
        return build_engine(self.engine_name, self.network, self.dtype)

    @cached_property
    def trust_region(self) -> bool:  # type: ignore[override]
        return self.step_size is not None

    @cached_property
    def reads_in_order(self) -> bool:  # type: ignore[override]
        return self.optimizer.reads_in_order

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network = self.network
        return {
            "params": network.initial_params(rng, self.dtype),
            **identity(network.inputs, network.outputs)._asdict(),
            **self.optimizer.initial_state(network.trainable, self.dtype),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.trainable if trainable else self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(
            state["params"], constants_of(state), self.clip_inputs, threads
        )

    def begin(self, state: State, rows: Batch, context: Context) -> State:
        """Take the constants from this fit's rows, and mend a std that has collapsed."""
        old = constants_of(state)
        new = self._measured_constants(old, rows, context)
        state = {**state, **new._asdict()}
        if self.preserve_outputs:
            state["params"] = preserve_outputs(self.network, state["params"], old, new)
        return {**state, "params": self._with_std_recovered(state, rows, context)}

    def _measured_constants(
        self, constants: Normalization, rows: Batch, context: Context
    ) -> Normalization:
        """Replace those of the constants that are to follow the data."""
        if self.normalize_inputs:
            x = batch_moments(rows, "xs", context.group)
            if self.channels is not None:
                # A pixel that has hardly varied so far would otherwise be a huge outlier later.
                x.var[self.channels] = x.var[self.channels].mean(axis=1, keepdims=True)
            x_std = input_scale(x.mean, x.var, context.rounding)
            constants = constants._replace(x_mean=x.mean[None], x_std=x_std[None])
        if self.normalize_outputs:
            y = batch_moments(rows, "ys", context.group)
            constants = constants._replace(y_mean=y.mean[None], y_std=target_scale(y.var)[None])
        return constants

    def _with_std_recovered(self, state: State, rows: Batch, context: Context) -> Array:
        """Return parameters in which a collapsed std is raised to the size of the errors.

        A std collapses on constant targets, for example.
        """
        network = self.network
        params = state["params"]
        if not network.learn_std:
            return params
        initial_log_std = math.log(network.init_std)
        small_log_std = initial_log_std - 1
        if not network.std_per_row and (params[-network.outputs :] >= small_log_std).all():
            return params
        predict = self.predictor(state, context.threads)
        y_std = state["y_std"]

        def statistics_of(chunk: Batch) -> Array:
            mean, log_std = np.hsplit(predict(chunk["xs"], True).outputs, 2)
            error = chunk["ys"] - mean
            z = error * np.exp(-log_std)
            return np.hstack([log_std - np.log(y_std), z * z, np.square(error / y_std)])

        means = batch_mean(rows, statistics_of, 3 * network.outputs, context.group)
        log_std, z_squared, squared_error = np.split(means, 3)
        collapsed = (log_std < small_log_std) & (z_squared > _COLLAPSED_Z**2)
        raised = np.clip(0.5 * np.log(squared_error), MIN_LOG_STD, initial_log_std)
        return reset_std(network, params, collapsed, raised)

    def objective(self, state: State, batch: Batch, context: Context) -> Objective:
        """Return the mean loss of one batch, for an optimiser to lower.

        The batch is normalised once, unless the optimiser reads it in order. Images stay raw, and
        come in parts unless the engine can read them where they lie.
        """
        weight: float = len(batch)
        if "weights" in batch.columns:
            weight = sum(chunk["weights"].sum(dtype=np.float64) for chunk in batch.chunks())
        images = self.channels is not None
        prepare = partial(
            normalized,
            constants=constants_of(state),
            clip=self.clip_inputs,
            dtype=self.dtype,
            mean_weight=context.group.allreduce([float(weight)])[0] / context.counts.sum(),
            images=images,
        )
        settings = (state["params"], context, self.step_size)
        in_place = isinstance(batch.index, range) and readable_in_place(batch.columns["xs"])
        if not self.reads_in_order and (in_place or not images):
            return Objective(self.engine, self.loss, prepare(batch), *settings)
        part_rows = max(4 * batch.chunk_rows, _LEAST_IMAGES if images else 1)
        return Objective(self.engine, self.loss, batch, *settings, prepare, part_rows)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        return optimize(self.optimizer, self.objective(state, batch, context), state)

    def divergence(self, old: State, new: State, batch: Batch, context: Context) -> float:
        predictors = [self.predictor(state, context.threads) for state in (old, new)]

        def kl_of(chunk: Batch) -> Array:
            before, after = (np.hsplit(each(chunk["xs"], True).outputs, 2) for each in predictors)
            return gaussian.divergence(before[0], before[1], after[0], after[1], 0.0)

        return float(batch_mean(batch, kl_of, self.network.outputs, context.group).sum())
