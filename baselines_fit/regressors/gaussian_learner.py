"""A network that gives a Gaussian, fitted by maximum likelihood on normalised rows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..checks import Array
from ..engines.base import Engine, Predictor
from ..engines.choice import build_engine
from ..engines.losses import NegativeLogLikelihood
from ..fitting.batch import Batch
from ..fitting.learner import Context, Learner, Portion, State, Step
from ..fitting.optimization import OPTIMIZER_PREFIX, constants_of, optimize
from ..fitting.rewriting import preserve_outputs, reset_std
from ..fitting.rows import Chunk, Rows
from ..networks import gaussian
from ..networks.network import MIN_LOG_STD, Network
from ..optimizers.base import Optimizer
from ..optimizers.objective import Objective
from ..stats.normalization import Normalization, identity, input_scale, target_scale
from ..storage.state_dicts import prefixed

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

    @property
    def trust_region(self) -> bool:
        return self.step_size is not None

    @property
    def reads_in_order(self) -> bool:
        return self.optimizer.reads_in_order

    @property
    def batching(self) -> tuple[int | None, float]:
        return self.batchsize, self.subsample_factor

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network = self.network
        params = np.zeros(network.size, self.dtype)
        if rng is not None:
            params[:] = network.initial_params(rng)
        constants = identity(network.inputs, network.outputs)._asdict()
        return {"params": params, **constants, **self.initial_optimizer_state()}

    def initial_optimizer_state(self) -> State:
        entries = self.optimizer.initial_state(self.network.trainable, self.dtype)
        return prefixed(OPTIMIZER_PREFIX, entries)

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.trainable if trainable else self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(
            state["params"], constants_of(state), self.clip_inputs, threads
        )

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        """Take the constants from this fit's rows, and mend a std that has collapsed."""
        old = constants_of(state)
        new = self._measured_constants(old, rows, context)
        state = {**state, **new._asdict()}
        if self.preserve_outputs:
            state["params"] = preserve_outputs(self.network, state["params"], old, new)
        return {**state, "params": self._with_std_recovered(state, rows, context)}

    def _measured_constants(
        self, constants: Normalization, rows: Rows, context: Context
    ) -> Normalization:
        """Replace those of the constants that are to follow the data."""
        if not (self.normalize_inputs or self.normalize_outputs):
            return constants
        x, y = rows.moments(context.group)
        if self.normalize_inputs:
            if self.channels is not None:
                # A pixel that has hardly varied so far would otherwise be a huge outlier later.
                x.var[self.channels] = x.var[self.channels].mean(axis=1, keepdims=True)
            x_std = input_scale(x.mean, x.var, rows.epsilon)
            constants = constants._replace(x_mean=x.mean[None], x_std=x_std[None])
        if self.normalize_outputs:
            constants = constants._replace(y_mean=y.mean[None], y_std=target_scale(y.var)[None])
        return constants

    def _with_std_recovered(self, state: State, rows: Rows, context: Context) -> Array:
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

        def statistics_of(chunk: Chunk) -> Array:
            prediction = predict(chunk.xs, True)
            error = chunk.ys - prediction.mean
            z = error * np.exp(-prediction.log_std)
            return np.hstack([prediction.log_std - np.log(y_std), z * z, np.square(error / y_std)])

        means = rows.average(statistics_of, 3 * network.outputs, context.group)
        log_std, z_squared, squared_error = np.split(means, 3)
        collapsed = (log_std < small_log_std) & (z_squared > _COLLAPSED_Z**2)
        raised = np.clip(0.5 * np.log(squared_error), MIN_LOG_STD, initial_log_std)
        return reset_std(network, params, collapsed, raised)

    def objective(self, state: State, portion: Portion, context: Context) -> Objective:
        """Return the negative log-likelihood of one batch, for an optimiser to lower."""
        total_weight = context.group.allreduce([float(portion.rows.total_weight())])[0]
        batch = Batch(
            rows=portion.rows,
            constants=constants_of(state),
            clip=self.clip_inputs,
            dtype=self.dtype,
            mean_weight=total_weight / portion.counts.sum(),
            resident=not self.reads_in_order,
            images=self.channels is not None,
        )
        return Objective(
            engine=context.watched(self.engine, self.network),
            network=self.network,
            loss=NegativeLogLikelihood(),
            source=batch,
            start=state["params"],
            step_size=self.step_size,
            group=context.group,
            counts=portion.counts,
            rng=context.rng,
            threads=context.threads,
            progress=portion.progress,
        )

    def train(self, state: State, portion: Portion, context: Context) -> Step:
        return optimize(self.optimizer, self.objective(state, portion, context), state)

    def divergence(self, old: State, new: State, rows: Rows, context: Context) -> float:
        if not self.trust_region:
            return math.nan
        predict_old = self.predictor(old, context.threads)
        predict_new = self.predictor(new, context.threads)

        def kl_of(chunk: Chunk) -> Array:
            before = predict_old(chunk.xs, True)
            after = predict_new(chunk.xs, True)
            return gaussian.divergence(before.mean, before.log_std, after.mean, after.log_std, 0.0)

        return float(rows.average(kl_of, self.network.outputs, context.group).sum())
