"""The methods that every regressor, baseline and policy has."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..checks import Array
from ..storage.state_dicts import checked_state
from .call import fit_model, record_entries, rehearse
from .core import Core, Widths
from .fit import Fit, Screened
from .learner import Learner, State
from .options import Options
from .parameters import flat_parameters, with_flat_parameters
from .pickling import pickled_parts, unpickled_arguments
from .ranks import arrange_rendezvous, join_rendezvous
from .report import FitReport
from .rows import Rows

# The library's own models, by the names under which they are saved.
MODELS: dict[str, type["Model"]] = {}


class Model:
    """A learner and its state, which can be fitted, saved, copied and pickled.

    The library's subclasses keep their attributes in ``__slots__``, and their constructors make
    them again. So ``__dict__`` holds only what a user has added, and a pickle takes that along.
    """

    __slots__ = ("__dict__", "__weakref__", "_core")

    _kind: ClassVar[str]  # This names the library's class that this is, or derives from.
    _core: Core[Any]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("baselines_fit."):
            cls._kind = cls.__name__
            MODELS[cls.__name__] = cls

    def __init__(
        self, learner: Learner, widths: Widths, options: Options, arguments: Mapping[str, Any]
    ) -> None:
        self._core = Core(self._kind, learner, widths, options, arguments)

    def get_param_values(self, trainable: bool = False) -> Array:
        """Return the parameters as one new vector.

        With ``trainable``, it leaves out those that the optimiser holds still, such as a fixed std.
        """
        return flat_parameters(self._core.learner, self._core.state, trainable)

    def set_param_values(self, flat: Any, trainable: bool = False) -> None:
        """Replace the parameters with a finite vector like that of `get_param_values`."""
        core = self._core
        core.commit(with_flat_parameters(core.learner, core.state, flat, trainable))

    def state_dict(self) -> dict[str, Array]:
        """Return copies of all that a fit changes, the optimiser and the generator included."""
        return self._core.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the `state_dict` of a model with the same shapes and kind of optimiser.

        It may be from an earlier release. If it does not fit, the model stays as it was.
        """
        self._core.load_state_dict(state, self._checked_own_part)

    def init_par_objs(self, n_parallel: int, *, timeout: float = 3600) -> None:
        """Prepare to fit in ``n_parallel`` processes that you start yourself.

        Call this in the parent, pass the model to each ``Process`` as an argument, and call
        `init_rank` there. A rank waits up to ``timeout`` seconds for the others.
        """
        arrange_rendezvous(self._core, n_parallel, timeout)

    def init_rank(self, rank: int) -> None:
        """Join the processes of `init_par_objs`. From now on they all fit this model together."""
        join_rendezvous(self._core, rank)

    def force_compile(self) -> None:
        """Compile now, so that workers started afterwards need not. The model does not change."""
        rehearse(self._core)

    def _fit(self, prepare: Callable[[], Rows], log: bool) -> FitReport:
        return fit_model(self._core, prepare, self._train, self._log if log else None)

    def _train(
        self, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        """Give the state after a fit, or None if it stays; and more entries for the log."""
        return fit.run(state, screened), {}

    def _log(self, entries: Mapping[str, float]) -> None:
        record_entries(self._core, entries)

    def _checked_own_part(self, entries: Mapping[str, Any]) -> State:
        """Give checked copies of a state's entries that belong to one rank. Most have none."""
        return checked_state(entries, {})

    def __getstate__(self) -> dict[str, Any]:
        parts = pickled_parts(self._core)
        if self._core.first_optimizer is not getattr(self._core.learner, "optimizer", None):
            parts["first_optimizer"] = self._core.first_optimizer
        return {**parts, "state": self.state_dict(), "attributes": dict(vars(self))}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        MODELS[self._kind].__init__(self, **unpickled_arguments(pickled))
        self._core.rendezvous = pickled.get("rendezvous")
        self._core.first_optimizer = pickled.get("first_optimizer", self._core.first_optimizer)
        vars(self).update(pickled["attributes"])
        self.load_state_dict(pickled["state"])

    def __copy__(self) -> "Model":
        return self._copied(self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        pickled = self.__getstate__()
        pickled["attributes"] = copy.deepcopy(pickled["attributes"], memo)
        return self._copied(pickled)

    def _copied(self, pickled: dict[str, Any]) -> "Model":
        """A copy shares the logger, and writes to it as its original does."""
        pickled["arguments"]["logger"] = self._core.options.logger
        twin = object.__new__(type(self))
        twin.__setstate__(pickled)
        core_of(twin).identity = self._core.identity
        return twin


def core_of(model: Model) -> Core[Any]:
    """The inside of a model, for the library's packages. It is no part of the public API."""
    return model._core  # noqa: SLF001  This is the one door to it.
