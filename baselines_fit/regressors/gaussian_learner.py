"""A network that gives a Gaussian, fitted by maximum likelihood on normalised rows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..checks import Array
from ..engines.base import Engine, Head, Predictor
from ..engines.choice import build_engine
from ..fitting.batch import Batch
from ..fitting.learner import Context, Learner, Portion, State, Step
from ..fitting.optimization import OPTIMIZER_PREFIX, constants_of, optimize
from ..fitting.rewriting import preserve_outputs, reset_std
from ..fitting.rows import Chunk, Rows
from ..networks import gaussian
from ..networks.network import MIN_LOG_STD, Network
from ..optimizers.base import Optimizer
from ..optimizers.objective import Objective
from ..stats.normalization import identity, input_scale, target_scale
from ..storage.state_dicts import prefixed


@dataclass(frozen=True)
class GaussianLearner(Learner):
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
    resident: bool = True  # False where a normalised copy of a batch would be too large.
    channels: Array | None = None  # An image's columns, with a row for each channel.

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(
                "optimizer must be one of the library's, such as AdamOptimizer(), "
                f"got {self.optimizer!r}"
            )
        if self.optimizer.trust_region not in (None, self.trust_region):
            advice = ", or use PenaltyLbfgsOptimizer" if self.trust_region else ""
            raise ValueError(
                f"optimizer {type(self.optimizer).__name__} "
                f"{'cannot keep to' if self.trust_region else 'needs'} a trust region; "
                f"pass use_trust_region={not self.trust_region}{advice}"
            )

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
        return prefixed(
            OPTIMIZER_PREFIX, self.optimizer.initial_state(self.network.trainable, self.dtype)
        )

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.trainable if trainable else self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(
            state["params"], constants_of(state), self.clip_inputs, threads
        )

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        old = new = constants_of(state)
        if self.normalize_inputs or self.normalize_outputs:
            x, y = rows.moments(context.group)
            if self.normalize_inputs:
                if self.channels is not None:
                    # A pixel that has hardly varied so far would otherwise be a huge outlier later.
                    x.var[self.channels] = x.var[self.channels].mean(axis=1, keepdims=True)
                scale = input_scale(x.mean, x.var, rows.epsilon)
                new = new._replace(x_mean=x.mean[None], x_std=scale[None])
            if self.normalize_outputs:
                new = new._replace(y_mean=y.mean[None], y_std=target_scale(y.var)[None])
        state = {**state, **new._asdict()}
        if self.preserve_outputs:
            state["params"] = preserve_outputs(self.network, state["params"], old, new)
        return {**state, "params": self._with_std_recovered(state, rows, context)}

    def _with_std_recovered(self, state: State, rows: Rows, context: Context) -> Array:
        """Raise a std that has collapsed, as on constant targets, to the residual."""
        network, params = self.network, state["params"]
        ceiling = math.log(network.init_std)
        healthy = not network.std_per_row and (params[-network.outputs :] >= ceiling - 1).all()
        if healthy or not network.learn_std:
            return params
        predict, y_std = self.predictor(state, context.threads), state["y_std"]

        def fit_of(chunk: Chunk) -> Array:
            mean, log_std, _ = predict(chunk.xs, True)
            error = chunk.ys - mean
            z = error * np.exp(-log_std)
            return np.hstack([log_std - np.log(y_std), z * z, np.square(error / y_std)])

        means = rows.average(fit_of, 3 * network.outputs, context.group)
        log_std, z_squared, squared_error = means.reshape(3, -1)
        collapsed = (log_std < ceiling - 1) & (z_squared > 3**2)
        raised = np.clip(0.5 * np.log(squared_error), MIN_LOG_STD, ceiling)
        return reset_std(network, params, collapsed, raised)

    def objective(self, state: State, portion: Portion, context: Context) -> Objective:
        rows, group = portion.rows, context.group
        mean_weight = group.allreduce([float(rows.total_weight())])[0] / portion.counts.sum()
        resident = self.resident and not self.reads_in_order
        batch = Batch(
            rows, constants_of(state), self.clip_inputs, self.dtype, mean_weight, resident
        )
        return Objective(
            self.engine,
            self.network,
            Head.LIKELIHOOD,
            batch,
            state["params"],
            self.step_size,
            group,
            portion.counts,
            context.rng,
            context.threads,
            portion.progress,
        )

    def train(self, state: State, portion: Portion, context: Context) -> Step:
        return optimize(self.optimizer, self.objective(state, portion, context), state)

    def divergence(self, old: State, new: State, rows: Rows, context: Context) -> float:
        if not self.trust_region:
            return math.nan
        before, after = (self.predictor(state, context.threads) for state in (old, new))

        def kl_of(chunk: Chunk) -> Array:
            outputs = (*before(chunk.xs, True)[:2], *after(chunk.xs, True)[:2])
            return gaussian.divergence(*outputs, 0.0)

        return float(rows.average(kl_of, self.network.outputs, context.group).sum())
