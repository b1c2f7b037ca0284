"""The methods that every regressor, baseline and policy has."""

import copy
import multiprocessing.context
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..logs.logger import TabularLogger
from ..logs.logger import logger as default_logger
from ..optimizers.base import DivergedError
from ..optimizers.context import Context, State
from ..parallel.group import ALONE
from ..parallel.shared_memory import Rendezvous, SharedMemoryGroup
from ..storage.migrations.settings import migrated_arguments
from .core import Core, checked_like
from .learner import Learner
from .options import Options, planning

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
        self, learner: Learner, template: Batch, options: Options, arguments: Mapping[str, Any]
    ) -> None:
        self._core = Core(self._kind, learner, template, options, arguments)

    def get_param_values(self, trainable: bool = False) -> Array:
        """Return the parameters as one new vector.

        With ``trainable``, it leaves out those that the optimiser holds still, such as a fixed std.
        """
        return _flat_parameters(self._core.learner, self._core.state, trainable)

    def set_param_values(self, flat: Any, trainable: bool = False) -> None:
        """Replace the parameters with a finite vector like that of `get_param_values`."""
        core = self._core
        core.commit(_with_flat_parameters(core.learner, core.state, flat, trainable))

    def state_dict(self) -> dict[str, Array]:
        """Return copies of all that a fit changes, the optimiser and the generator included."""
        return self._core.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the `state_dict` of a model with the same shapes and kind of optimiser.

        It may be from an earlier release. If it does not fit, the model stays as it was.
        """
        self._core.load_state_dict(state)

    def init_par_objs(self, n_parallel: int, *, timeout: float = 3600) -> None:
        """Prepare to fit in ``n_parallel`` processes that you start yourself.

        Call this in the parent, pass the model to each ``Process`` as an argument, and call
        `init_rank` there. A rank waits up to ``timeout`` seconds for the others.
        """
        self._core.rendezvous = Rendezvous(checks.integer("n_parallel", n_parallel), timeout)

    def init_rank(self, rank: int) -> None:
        """Join the processes of `init_par_objs`. From now on they all fit this model together."""
        core = self._core
        if core.rendezvous is None:
            raise ValueError(
                "init_rank needs init_par_objs(n_parallel) in the parent first, and the model "
                "passed to Process as an argument"
            )
        rank = checks.integer("rank", rank, 0)
        if rank >= core.rendezvous.size:
            raise ValueError(f"rank must be from 0 to {core.rendezvous.size - 1}, got {rank}")
        core.options = core.options._replace(group=SharedMemoryGroup(core.rendezvous, rank))
        if rank > 0 and isinstance(core.options.logger, TabularLogger):
            core.options.logger.stop_writing()

    def force_compile(self) -> None:
        """Compile now, so that workers started afterwards need not. The model does not change."""
        core = self._core
        rng = np.random.default_rng(0)
        context = Context(ALONE, rng, threads=1, counts=np.array([32]))
        for dtype in (np.float32, np.float64):
            columns = {
                name: rng.random((32, *a.shape[1:])).astype(bool if a.dtype == bool else dtype)
                for name, a in core.template.columns.items()
            }
            batch = Batch(columns)
            with suppress(DivergedError), np.errstate(all="ignore"):
                core.learner.train(core.learner.begin(core.state, batch, context), batch, context)
            core.predict(core.learner.rows_to_predict(batch))

    def __getstate__(self) -> dict[str, Any]:
        parts = _pickled_parts(self._core)
        if self._core.first_optimizer is not getattr(self._core.learner, "optimizer", None):
            parts["first_optimizer"] = self._core.first_optimizer
        return {**parts, "state": self.state_dict(), "attributes": dict(vars(self))}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        with planning(steps=0):
            arguments = migrated_arguments(self._kind, _unpickled_arguments(pickled))
            MODELS[self._kind].__init__(self, **arguments)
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
        """A copy shares the logger."""
        pickled["arguments"]["logger"] = self._core.options.logger
        twin = object.__new__(type(self))
        twin.__setstate__(pickled)
        return twin


def core_of(model: Model) -> Core[Any]:
    """The inside of a model, for the library's packages. It is no part of the public API."""
    return model._core  # noqa: SLF001  This is the one door to it.


def _flat_parameters(learner: Learner, state: State, trainable: bool) -> Array:
    sizes = learner.param_sizes(state, trainable)
    parts = [state[name].ravel()[:size] for name, size in sizes.items()]
    return np.concatenate(parts) if parts else np.zeros(0)


def _with_flat_parameters(learner: Learner, state: State, flat: Any, trainable: bool) -> State:
    """The state, with the entries that make up the vector replaced."""
    flat = checks.numeric("flat", flat)
    sizes = learner.param_sizes(state, trainable)
    total = sum(sizes.values())
    if flat.shape != (total,):
        raise ValueError(f"flat must have shape ({total},), got {flat.shape}")
    if not np.isfinite(flat).all():
        raise ValueError(f"flat must be finite, got {flat[~np.isfinite(flat)][0]} in it")

    changed = dict(state)
    start = 0
    for name, size in sizes.items():
        # The check below casts it back, and refuses a value that its dtype cannot hold.
        changed[name] = state[name].astype(np.float64)
        changed[name].flat[:size] = flat[start : start + size]
        start += size
    return checked_like(changed, state)


def _pickled_parts(core: Core[Any]) -> dict[str, Any]:
    """The constructor's arguments. The logger and the rendezvous go only into a new process."""
    arguments = {**core.settings, "error_file": core.options.error_file}
    if multiprocessing.context.get_spawning_popen() is None:
        return {"arguments": arguments}
    arguments["logger"] = _portable(core.options.logger)
    return {"arguments": arguments, "rendezvous": core.rendezvous}


def _unpickled_arguments(pickled: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(pickled["arguments"])
    if isinstance(arguments.get("logger"), str):
        arguments["logger"] = import_module(arguments["logger"])
    return arguments


def _portable(logger: Any) -> Any:
    """rllab's logger is a module, which travels by name. Each process has its own default one."""
    if isinstance(logger, ModuleType):
        return logger.__name__
    return None if logger is default_logger else logger
