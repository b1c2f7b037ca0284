"""The networks that estimate an action value: one, or under pessimism twins.

In training each also predicts how the observation changes. That tells its hidden layers far more
of what an action does than the value alone, of which the action explains little.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.base import Engine
from ..engines.choice import build_engine
from ..engines.losses import Loss
from ..engines.soft_value import ClippedDoubleQ
from ..networks.network import Network
from ..networks.towers import normed_mlp
from ..optimizers.context import OPTIMIZER_PREFIX, Context, State
from ..optimizers.soap import Pass, soap, soap_entries
from ..parallel.group import Group
from ..parallel.threads import mapped
from ..stats.moments import moments_of
from ..storage.state_dicts import prefixed, under

_PREFIXES = (f"{OPTIMIZER_PREFIX}0.", f"{OPTIMIZER_PREFIX}1.")  # Only training needs these entries.
FIRST_STEPS = _PREFIXES[0] + "steps"
_FIRST_BIAS_STD = 0.3
# The changes of a wider observation are not predicted. On Humanoid they crowd the value out.
_MOST_CHANGES = 32
_LEAST_CHANGE = 1e-6  # In stds of the input. A smaller one is rounding.
_LARGEST_CHANGE = 5.0  # In root mean squares of its changes.
_THREAD_FLOP = 5e7  # With less to do, a thread does not earn its start.


@dataclass(frozen=True)
class _SquaredError(Loss):
    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        errors = outputs - batch["targets"]
        return np.einsum("ij,ij->i", errors, errors) / 2, errors


@dataclass(frozen=True)
class TwinQ:
    """Inputs are standardised observations and then actions, and values are standardised too.

    A state's ``params`` have a row for each twin. While its ``pessimism`` is 0, the second rests.
    """

    observed: int
    actions: int
    hidden_sizes: tuple[int, ...]

    @cached_property
    def network(self) -> Network:
        inputs = self.observed + self.actions
        tower = normed_mlp((inputs, *self.hidden_sizes, 1))
        return Network(inputs, 1, tower, "vector", learn_std=False)

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    def initial_params(self, rng: np.random.Generator | None) -> Array:
        """Without first biases, the norm would make the values of few inputs jump at their mean."""
        params = np.stack([self.network.initial_params(rng, "float32", 0) for _ in range(2)])
        if rng is not None and self.hidden_sizes:
            for own in params:
                biases = self.network.split(own)[1]
                biases[:] = rng.normal(0, _FIRST_BIAS_STD, biases.shape)
        return params

    def training_entries(self) -> State:
        """Return SOAP's entries for each twin, and its last layer's columns for the changes."""
        last = self._trained.mean[-1].shapes[0]
        own = {**soap_entries(self._trained), "changes": np.zeros((last[0] + 1, last[1] - 1), "f4")}
        return prefixed(_PREFIXES[0], own) | prefixed(_PREFIXES[1], own)

    def clipped_double_q(self, state: State) -> ClippedDoubleQ:
        in_use = state["params"][: 2 if state["pessimism"] > 0 else 1]
        return ClippedDoubleQ(self.engine, in_use, float(state["pessimism"]))

    def values(self, state: State, inputs: Array, threads: int) -> Array:
        value = self.clipped_double_q(state)

        def outputs(params: Array) -> Array:
            return self.engine.outputs(params, inputs, -(-threads // len(value.params)))[:, 0]

        is_long = 2 * self.network.size * len(inputs) >= _THREAD_FLOP
        return value.of(mapped(outputs, list(value.params), threads if is_long else 1)).astype("f8")

    @property
    def predicted_changes(self) -> int:
        return self.observed if self.observed <= _MOST_CHANGES else 0

    def scaled_changes(self, inputs: Array, next_inputs: Array, group: Group) -> Array:
        """Return targets for the changes in the observations, which have a length of about 1."""
        changes = next_inputs[:, : self.observed] - inputs[:, : self.observed]
        mean, var, _ = moments_of(changes, group)
        units = np.maximum(np.sqrt(var + mean * mean), _LEAST_CHANGE).astype(np.float32)
        clipped = np.clip(changes / units, -_LARGEST_CHANGE, _LARGEST_CHANGE)
        return clipped / np.float32(math.sqrt(self.observed))

    def trained(
        self,
        state: State,
        rows: Batch,
        plan: Pass,
        weight_decay: float,
        context: Context,
    ) -> State:
        """Take a pass over rows whose ``targets`` are the value and then the changes."""
        twins = len(self.clipped_double_q(state).params)
        # Twins that began as copies part, since each has the rows in an order of its own.
        orders = [context.rng.permutation(len(rows)) for _ in range(twins)]
        # They take a thread each, unless their exchanges must come in order.
        at_once = min(context.threads, twins) if context.group.size == 1 else 1
        context = context._replace(threads=context.threads // at_once)

        def train(twin: int) -> State:
            own = under(_PREFIXES[twin], state)
            params = self._joined(state["params"][twin], own["changes"])
            # The decay is so slow that it can come all at once. In the last layer it would bias Q.
            hidden = self.network.trainable - len(own["changes"])
            params[:hidden] *= math.exp(-plan.rate * weight_decay * plan.steps)
            own["params"] = params
            shuffled = rows.select(orders[twin]).with_columns()
            return soap(self._trainer, _SquaredError(), own, shuffled, plan, context)

        moved, params = dict(state), state["params"].copy()
        for twin, own in enumerate(map(dict, mapped(train, list(range(twins)), at_once))):
            params[twin, : self.network.trainable], own["changes"] = self._parted(own.pop("params"))
            moved |= prefixed(_PREFIXES[twin], own)
        return moved | {"params": params}

    @cached_property
    def _trained(self) -> Network:
        inputs, outputs = self.network.inputs, 1 + self.predicted_changes
        return Network(inputs, outputs, normed_mlp((inputs, *self.hidden_sizes, outputs)))

    @cached_property
    def _trainer(self) -> Engine:
        return build_engine("fused", self._trained, "float32")

    def _joined(self, params: Array, changes: Array) -> Array:
        """Return the parameters of the network that is trained."""
        hidden, of_value = np.split(params[: self.network.trainable], [-len(changes)])
        return np.append(hidden, np.column_stack([of_value, changes]))

    def _parted(self, params: Array) -> tuple[Array, Array]:
        """Undo `_joined`."""
        rows, columns = self._trained.mean[-1].shapes[0]
        hidden, last = np.split(params, [-(rows + 1) * columns])
        last = last.reshape(rows + 1, columns)
        return np.append(hidden, last[:, 0]), last[:, 1:].copy()


def with_twin_copied(state: State) -> State:
    """Make the second network a copy of the first, for when it ends its rest."""
    own = prefixed(_PREFIXES[1], under(_PREFIXES[0], state))
    return {**state, **own, "params": state["params"][[0, 0]]}
