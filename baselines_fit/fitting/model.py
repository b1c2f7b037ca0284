"""What every regressor and baseline is: a learner, its one state, and the place of its logs."""

import copy
import multiprocessing.context
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from .. import checks
from ..checks import Array, frozen
from ..engines.base import Prediction, Predictor
from ..errors import NonFiniteError, NonFiniteWarning, warn
from ..logs.logger import TabularLogger
from ..logs.logger import logger as default_logger
from ..parallel.group import ALONE, announcing_errors
from ..parallel.shared_memory import Rendezvous, SharedMemoryGroup
from ..parallel.threads import available_threads, one_blas_thread
from ..randomness import generator_state, restored_generator
from ..storage.migrations import migrated_state, versioned_state
from ..storage.state_dicts import checked_mapping, checked_state
from . import settings
from .agreement import agree
from .failures import Recorder
from .fit import Fit, Incident, Screened, screen
from .learner import Context, Learner, State, own_part, shared_part
from .options import PROCESS_ARGUMENTS, Options
from .report import FitReport, log_entries
from .rows import Rows, checked_rows

MODELS: dict[str, type["Model"]] = {}


def _checked(state: Mapping[str, Any], template: State) -> dict[str, Array]:
    checked = checked_state(state, template)
    for name in ("x_std", "y_std"):
        if name in checked and not (checked[name] > 0).all():
            raise ValueError(f"state[{name!r}] must be positive")
    return checked


def _portable(logger: Any) -> Any:
    """A logger on its way into a new process. rllab's is a module, which travels by name."""
    if isinstance(logger, ModuleType):
        return logger.__name__
    return None if logger is default_logger else logger


class Model:
    _kind: ClassVar[str]  # The library's class that this is or derives from.

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("baselines_fit."):
            cls._kind, MODELS[cls.__name__] = cls.__name__, cls

    def __init__(self, learner: Learner, options: Options, arguments: Mapping[str, Any]) -> None:
        self._learner, self._options = learner, options
        self._settings = {k: v for k, v in arguments.items() if k not in PROCESS_ARGUMENTS}
        self._settings["seed"] = options.seed
        self._rng = np.random.default_rng([options.seed, 1])
        self._committed: State | None = None
        self._predictor: tuple[State, Predictor] | None = None
        self._rendezvous: Rendezvous | None = None
        self._identity = object()  # A logger tells models apart by this.

    @property
    def _state(self) -> State:
        # Drawn on first use, so that loading a file allocates only what the file holds.
        if self._committed is None:
            self._commit(self._learner.initial_state(np.random.default_rng(self._options.seed)))
        return self._committed or {}

    def _commit(self, state: State) -> None:
        self._committed = {name: frozen(array) for name, array in state.items()}

    def _threads(self) -> int:
        options = self._options
        return options.threads or (available_threads() if options.group.size == 1 else 1)

    def _assess(self, state: State, rows: Rows, context: Context) -> tuple[State, dict[str, float]]:
        """See the finite rows before they are fitted; gives a state and more entries to log."""
        return state, {}

    def _train(
        self, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        """The state after a fit, or None if it stays; and more entries to log."""
        assessed, entries = self._assess(state, screened.good, fit.context)
        return fit.run(assessed, screened), entries

    def _fit(self, prepare: Callable[[], Rows], log: bool) -> FitReport:
        started, before, options = time.perf_counter(), self._state, self._options
        screened, shared = agree(options.group, prepare, self._description, shared_part(before))
        start = {**shared, **own_part(before)}
        context = Context(options.group, self._rng, self._threads())
        recorder = Recorder(
            self._error_file(),
            options.group,
            self._record_arrays,
            options.name or self._kind,
            getattr(options.logger, "rows_written", None),
        )
        fit = Fit(self._learner, context, options.on_nonfinite, recorder)
        with announcing_errors(options.group), one_blas_thread(), np.errstate(all="ignore"):
            fitted, entries = self._train(fit, start, screened)
        if fit.failures and options.on_nonfinite == "raise":
            raise NonFiniteError(recorder.message())
        try:
            self._commit(start if fitted is None else fitted)
            report = fit.report(time.perf_counter() - started)
            if log:
                self._log(log_entries(report, self._learner.trust_region) | entries)
            if report.failures:
                warn(recorder.message(), NonFiniteWarning)
        except BaseException:
            self._commit(before)
            raise
        return report

    def _log(self, entries: Mapping[str, float]) -> None:
        name = self._options.name
        logger = default_logger if self._options.logger is None else self._options.logger
        named = {f"{name}_{key}" if name else key: value for key, value in entries.items()}
        if isinstance(logger, TabularLogger):
            logger.claim_keys(named, self._identity)
        for key, value in named.items():
            logger.record_tabular(key, value)

    def _error_file(self) -> Path | None:
        directory = getattr(self._options.logger, "directory", None)
        beside_log = (
            Path(directory, "failures.jsonl") if isinstance(directory, str | Path) else None
        )
        return self._options.error_file or beside_log

    def _record_arrays(self, incident: Incident) -> dict[str, Array]:
        state = versioned_state(self._kind, {**incident.state, "generator": incident.generator})
        return settings.file_arrays(self._kind, self._settings, state)

    def _description(self) -> dict[str, Any]:
        """What must be the same on every rank."""
        described = settings.encode(self._settings)
        described |= described.pop("regressor_args", None) or {}
        shared = shared_part(self._state)
        shapes = {f"the shape of {name}": list(array.shape) for name, array in shared.items()}
        return {
            **described,
            **shapes,
            "class": self._kind,
            "seed": None,
            "threads": None,
            "name": None,
        }

    def _predict(self, xs: Array, with_std: bool = False, what: str = "xs") -> Prediction:
        cached = self._predictor
        if cached is None or cached[0] is not self._committed:
            cached = self._predictor = (
                self._state,
                self._learner.predictor(self._state, self._threads()),
            )
        prediction = cached[1](xs, with_std)
        if prediction.bad_rows and what:
            first = int(np.isnan(prediction.mean).any(axis=1).argmax())
            warn(
                f"{what} is not finite in {prediction.bad_rows} of {len(xs)} rows, first in row "
                f"{first}; those rows are predicted as NaN",
                NonFiniteWarning,
            )
        return prediction

    def init_par_objs(self, n_parallel: int, *, timeout: float = 3600) -> None:
        """In the parent, before starting ``n_parallel`` processes of one's own with this model."""
        self._rendezvous = Rendezvous(checks.integer("n_parallel", n_parallel), timeout)

    def init_rank(self, rank: int) -> None:
        """In each of those processes. From then on the model fits together with the others."""
        if self._rendezvous is None:
            raise ValueError(
                "init_rank needs init_par_objs(n_parallel) in the parent first, and the model "
                "passed to Process as an argument"
            )
        if checks.integer("rank", rank, 0) >= self._rendezvous.size:
            raise ValueError(f"rank must be from 0 to {self._rendezvous.size - 1}, got {rank}")
        self._options = self._options._replace(group=SharedMemoryGroup(self._rendezvous, int(rank)))
        self._predictor = None
        if isinstance(self._options.logger, TabularLogger) and rank:
            self._options.logger.stop_writing()

    def force_compile(self) -> None:
        """Compile now, so that workers started afterwards need not. The model does not change."""
        rng, state = np.random.default_rng(0), self._state
        for dtype in (np.float32, np.float64):
            xs, ys = (rng.normal(size=(4, width)).astype(dtype) for width in self._widths())
            fit = Fit(
                self._learner,
                Context(ALONE, rng, 1),
                "rollback",
                Recorder(None, ALONE, self._record_arrays, ""),
            )
            with np.errstate(all="ignore"):
                fit.run(state, screen(checked_rows(xs, ys, None, xs.shape[1:], ys.shape[1])))
            self._predict(xs, what="")

    def _widths(self) -> tuple[int, int]:
        """Of the learner's inputs and targets."""
        raise NotImplementedError

    def get_param_values(self, trainable: bool = False) -> Array:
        """The parameters as one new vector."""
        sizes = self._learner.param_sizes(self._state, trainable)
        parts = [self._state[name].ravel()[:size] for name, size in sizes.items()]
        return np.concatenate(parts) if parts else np.zeros(0)

    def set_param_values(self, flat: Any, trainable: bool = False) -> None:
        """Replace the parameters with a vector like that of `get_param_values`."""
        flat, state = checks.numeric("flat", flat), shared_part(self._state)
        sizes, start = self._learner.param_sizes(state, trainable), 0
        if flat.shape != (sum(sizes.values()),):
            raise ValueError(f"flat must have shape ({sum(sizes.values())},), got {flat.shape}")
        if not np.isfinite(flat).all():
            raise ValueError(f"flat must be finite, got {flat[~np.isfinite(flat)][0]} in it")
        for name, size in sizes.items():
            state[name] = state[name].astype(np.float64)
            state[name].flat[:size] = flat[start : (start := start + size)]
        self._commit({**_checked(state, shared_part(self._state)), **own_part(self._state)})

    def state_dict(self) -> dict[str, Array]:
        """Copies of all that a fit changes: parameters, constants, optimiser and generator."""
        copies = {name: array.copy() for name, array in self._state.items()}
        return versioned_state(self._kind, {**copies, "generator": generator_state(self._rng)})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the `state_dict` of a model with the same shapes and kind of optimiser."""
        template = {**self._learner.initial_state(None), "generator": generator_state(self._rng)}
        entries = migrated_state(self._kind, checked_mapping(state))
        shared = _checked(shared_part(entries), template)
        own = self._checked_own_part(own_part(entries))
        self._rng = restored_generator(shared.pop("generator"))
        self._commit({**shared, **own})

    def _checked_own_part(self, entries: Mapping[str, Any]) -> State:
        """Copies of the entries that are this rank's own. Most models have none."""
        return checked_state(entries, {})

    def __getstate__(self) -> dict[str, Any]:
        """Arguments and arrays alone, so that a pickle outlives changes to the library's inside."""
        options = self._options
        arguments = {**self._settings, "error_file": options.error_file}
        rendezvous = None
        if multiprocessing.context.get_spawning_popen() is not None:
            rendezvous, arguments["logger"] = self._rendezvous, _portable(options.logger)
        own = (
            "_learner",
            "_options",
            "_settings",
            "_rng",
            "_committed",
            "_predictor",
            "_mirrors",
            "_features",
            "_actions",
            "_rendezvous",
            "_identity",
        )
        added = {name: value for name, value in vars(self).items() if name not in own}
        added |= {"_rendezvous": rendezvous} if rendezvous else {}
        return {"arguments": arguments, "state": self.state_dict(), "attributes": added}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        arguments = dict(pickled["arguments"])
        if isinstance(arguments.get("logger"), str):
            arguments["logger"] = import_module(arguments["logger"])
        MODELS[self._kind].__init__(self, **arguments)
        vars(self).update(pickled["attributes"])
        self.load_state_dict(pickled["state"])

    def __copy__(self) -> "Model":
        return self._copied(self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        pickled = self.__getstate__()
        return self._copied({**pickled, "attributes": copy.deepcopy(pickled["attributes"], memo)})

    def _copied(self, pickled: dict[str, Any]) -> "Model":
        twin = object.__new__(type(self))
        pickled["arguments"]["logger"] = self._options.logger
        twin.__setstate__(pickled)
        twin._identity = self._identity  # A copy shares the logger, and writes as its original.
        return twin
