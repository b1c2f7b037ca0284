"""rllab's MLP baseline."""

from collections.abc import Mapping
from typing import Any

from .. import checks
from ..envs import spaces
from ..fitting.model import core_of
from ..fitting.options import PROCESS_ARGUMENTS, arguments_of
from ..parallel.group import Group
from ..regressors.mlp import GaussianMLPRegressor
from ..regressors.regressor import GaussianRegressor
from ..storage.files import PathLike
from .baseline import Baseline
from .features import Features

# A baseline and its regressor both take these arguments, with these defaults.
_SHARED = {
    "subsample_factor": 1.0,
    "name": "vf",
    "seed": None,
    "on_nonfinite": "drop",
    **dict.fromkeys(PROCESS_ARGUMENTS),
}


class RegressorBaseline(Baseline):
    """A baseline with a regressor's learner."""

    def __init__(
        self, regressor: GaussianRegressor, features: Features, arguments: Mapping[str, Any]
    ) -> None:
        core = core_of(regressor)
        # The regressor has resolved the seed and the optimiser, so its settings are the ones saved.
        given = arguments["regressor_args"] or {}
        own = {name: core.settings[name] for name in given if name not in _SHARED}
        shared = {name: core.settings[name] for name in _SHARED if name not in PROCESS_ARGUMENTS}
        settings = {**arguments, **shared, "regressor_args": own}
        super().__init__(core.learner, features, core.options, settings)


def regressor_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """``regressor_args``, with those of the baseline's arguments that the regressor takes."""
    given = {} if arguments["regressor_args"] is None else arguments["regressor_args"]
    if not isinstance(given, Mapping):
        raise TypeError(f"regressor_args must be a dict or None, got {given!r}")
    fixed = given.keys() & {"input_shape", "output_dim"}
    if fixed:
        raise ValueError(f"regressor_args cannot set {min(fixed)}, which follows from env_spec")
    for name, default in _SHARED.items():
        if name in given and arguments[name] not in (default, given[name]):
            raise ValueError(
                f"{name} is given twice: {arguments[name]!r}, and {given[name]!r} in regressor_args"
            )
    return {name: arguments[name] for name in _SHARED} | dict(given)


class GaussianMLPBaseline(RegressorBaseline):
    """rllab's baseline: a `GaussianMLPRegressor` of the returns.

    Its input is the last ``num_seq_inputs`` observations, padded with a path's first.
    ``regressor_args`` are passed to the regressor, and so are the other arguments. ``env_spec`` is
    an environment, an observation space, a width or a shape.
    """

    def __init__(
        self,
        env_spec: Any,
        subsample_factor: float = 1.0,
        num_seq_inputs: int = 1,
        regressor_args: Mapping[str, Any] | None = None,
        *,
        name: str = "vf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
        window = checks.integer("num_seq_inputs", num_seq_inputs)
        features = Features(spaces.describe(env_spec), window=window)
        regressor = GaussianMLPRegressor((features.width,), 1, **regressor_arguments(arguments))
        super().__init__(regressor, features, arguments)
