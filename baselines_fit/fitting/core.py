"""The inside of a model: its learner, its settings, and the one state that it holds.

A `Model` shows its users a few methods, and keeps the rest here for the library's own packages.
"""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from ..checks import Array, frozen
from ..data.batch import Batch
from ..engines.base import Prediction, Predictor
from ..errors import NonFiniteWarning, warn
from ..optimizers.adam import AdamOptimizer, FirstOrderOptimizer
from ..optimizers.conjugate_gradient import ConjugateGradientOptimizer
from ..optimizers.context import OPTIMIZER_PREFIX, State
from ..optimizers.lbfgs import LbfgsOptimizer
from ..optimizers.penalty_lbfgs import PenaltyLbfgsOptimizer
from ..parallel.shared_memory import Rendezvous
from ..parallel.threads import available_threads
from ..randomness import generator_state, restored_generator
from ..storage.arguments import encode
from ..storage.migrations.states import (
    ANEW,
    current_version,
    is_begun_anew,
    migrated_state,
    versioned_state,
)
from ..storage.state_dicts import checked_mapping, checked_state, prefixed, under, without
from .learner import Learner
from .options import PROCESS_ARGUMENTS, Options

STATE_PREFIX = "state."  # A file's arrays that hold the state have names that begin with this.
OWN_PREFIX = "own."  # A state dict has the memory under this.
SAVED_OPTIMIZERS = {
    kind.__name__: kind
    for kind in (
        AdamOptimizer,
        FirstOrderOptimizer,
        ConjugateGradientOptimizer,
        LbfgsOptimizer,
        PenaltyLbfgsOptimizer,
    )
}

SomeLearner = TypeVar("SomeLearner", bound=Learner)


class Memory(Protocol):
    """The rows that one rank keeps between fits. Like a state, it is replaced whole."""

    def entries(self) -> State: ...

    def restored(self, entries: Mapping[str, Any]) -> Self:
        """Return the memory that has these `entries`, or raise a `ValueError`."""
        ...


class Core(Generic[SomeLearner]):
    def __init__(
        self,
        kind: str,
        learner: SomeLearner,
        template: Batch,
        options: Options,
        arguments: Mapping[str, Any],
    ) -> None:
        self.kind = kind  # This is the name of the library's class, under which a file is saved.
        self.learner = learner
        self.template = template  # This has no rows, but the learner's columns, the inputs first.
        self.memory: Any = None  # A model that has a `Memory` sets it.
        self.options = options
        self.settings = {k: v for k, v in arguments.items() if k not in PROCESS_ARGUMENTS}
        self.settings["seed"] = options.seed
        self.rng = np.random.default_rng([options.seed, 1])
        self.rendezvous: Rendezvous | None = None
        self.followers: list[Callable[[State], None]] = []  # Each is told of every new state.
        # A checkpoint restores what has changed since the first. It never changes the second,
        # which is the program's latest choice.
        self.first_optimizer: Any = getattr(learner, "optimizer", None)
        self.given_optimizer: Any = self.first_optimizer
        self._state: State | None = None
        self._predictor: tuple[State, Options, Predictor] | None = None

    @property
    def state(self) -> State:
        # It is drawn on first use, so that loading a file allocates only what the file holds.
        if self._state is None:
            return self.commit(self.new_state())
        return self._state

    def new_state(self) -> State:
        return self.learner.initial_state(np.random.default_rng(self.options.seed))

    def commit(self, state: State, memory: Memory | None = None) -> State:
        """Replace the state whole, and the memory if one is given. Return the state as held."""
        self.memory = self.memory if memory is None else memory
        self._state = {name: frozen(array) for name, array in state.items()}
        for follow in self.followers:
            follow(self._state)
        return self._state

    def at(self, state: State) -> "Core[SomeLearner]":
        """Give a core that predicts from an earlier state. This one does not change."""
        twin = copy.copy(self)
        twin.followers = []
        twin.commit(state)
        return twin

    @contextmanager
    def rewinding_generator(self) -> Iterator[None]:
        """Take back the block's draws if it raises."""
        before = self.rng.bit_generator.state
        try:
            yield
        except BaseException:
            self.rng.bit_generator.state = before
            raise

    def change_optimizer(self, optimizer: Any) -> None:
        """Give a regressor's learner another optimiser. One of the same kind keeps the state."""
        old: Any = self.learner
        learner = replace(old, optimizer=optimizer)
        state = self.state
        if optimizer.kind != old.optimizer.kind:
            kept = without(state, OPTIMIZER_PREFIX)
            self.commit({**kept, **optimizer.initial_state(old.network.trainable, old.dtype)})
        self.learner = learner
        self.settings["optimizer"] = optimizer

    @property
    def name(self) -> str:
        """What a message calls the model."""
        return self.options.name or self.kind

    @property
    def threads(self) -> int:
        """A group's ranks already fill the cores, so by default each has one thread."""
        if self.options.threads is not None:
            return self.options.threads
        return available_threads() if self.options.group.size == 1 else 1

    def predict(self, xs: Array, with_std: bool = False, warn_of: str | None = None) -> Prediction:
        """Rows that are not finite get NaN, and a warning if ``warn_of`` names their array."""
        prediction = self._current_predictor()(xs, with_std)
        if prediction.bad_rows and warn_of is not None:
            first = int(np.isnan(prediction.outputs).any(axis=1).argmax())
            warn(
                f"{warn_of} is not finite in {prediction.bad_rows} of {len(xs)} rows, first in "
                f"row {first}; those rows are predicted as NaN",
                NonFiniteWarning,
            )
        return prediction

    def _current_predictor(self) -> Predictor:
        """Making a predictor packs the weights, which costs more than predicting one row."""
        if self._predictor is not None:
            state, options, predictor = self._predictor
            if state is self._state and options is self.options:
                return predictor
        state = self.state
        predictor = self.learner.predictor(state, self.threads)
        self._predictor = (state, self.options, predictor)
        return predictor

    def description(self) -> dict[str, Any]:
        """What must be the same on every rank of a group."""
        described = encode(self.settings, SAVED_OPTIMIZERS)
        described |= described.pop("regressor_args", None) or {}
        for name, array in self.state.items():
            described[f"the shape of {name}"] = list(array.shape)
        may_differ = dict.fromkeys(("seed", "threads", "name"))
        return {**described, "class": self.kind, **may_differ}

    def state_dict(self, memory: Memory | None = None) -> dict[str, Array]:
        """Return copies of the state, with the model's own memory unless another is given."""
        memory = self.memory if memory is None else memory
        own = {} if memory is None else prefixed(OWN_PREFIX, memory.entries())
        copies = {name: array.copy() for name, array in {**self.state, **own}.items()}
        return versioned_state(self.kind, {**copies, "generator": generator_state(self.rng)})

    def load_state_dict(self, given: Any) -> None:
        entries = migrated_state(self.kind, checked_mapping(given))
        learner = self.learner.matching(entries)
        memory = None
        if self.memory is not None:
            memory = self.memory.restored(under(OWN_PREFIX, entries))
            entries = without(entries, OWN_PREFIX)
        template = {**learner.initial_state(None), "generator": generator_state(self.rng)}
        anew = {name: template[name] for name in template if is_begun_anew(entries, name)}
        state = checked_like(without(entries, ANEW) | anew, template)
        self.rng = restored_generator(state.pop("generator"))
        self.learner = learner
        self.commit(state, memory)

    def file_arrays(self, state_dict: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays of a file that holds this model with the given state."""
        return {
            "format_version": np.array(current_version(self.kind)),
            "model": np.array(self.kind),
            "settings": np.array(json.dumps(encode(self.settings, SAVED_OPTIMIZERS))),
            **prefixed(STATE_PREFIX, state_dict),
        }


def checked_like(entries: Mapping[str, Any], template: State) -> dict[str, Array]:
    checked = checked_state(entries, template)
    for name in ("x_std", "y_std"):
        if name in checked and not (checked[name] > 0).all():
            raise ValueError(f"state[{name!r}] must be positive")
    return checked
