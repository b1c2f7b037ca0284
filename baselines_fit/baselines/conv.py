"""The baseline for image observations."""

from collections.abc import Mapping
from typing import Any

from .. import checks
from ..envs import spaces
from ..fitting.options import arguments_of
from ..parallel.group import Group
from ..regressors.conv import GaussianConvRegressor
from ..storage.files import PathLike
from .features import Features
from .mlp import RegressorBaseline, regressor_arguments


class GaussianConvBaseline(RegressorBaseline):
    """A `GaussianConvRegressor` of the returns, for observations that are images.

    By default it has two layers of 16 3×3 filters at stride 2, and then 32 units.
    ``regressor_args`` are passed to the regressor, and so are the other arguments. ``env_spec`` is
    an environment, an observation space, or the shape of an image.
    """

    def __init__(
        self,
        env_spec: Any,
        subsample_factor: float = 1.0,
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
        space = spaces.describe(env_spec)
        given = regressor_arguments(arguments)
        if len(space.get("box", ())) not in (2, 3):
            raise ValueError(
                f"the conv baseline needs images with 2 or 3 axes, but env_spec is {space}; "
                "use the value baseline"
            )
        filters = checks.integers("conv_filters", given.get("conv_filters", (16, 16)))
        defaults: dict[str, Any] = {
            "hidden_sizes": (32,),
            "conv_filters": filters,
            "conv_filter_sizes": (3,) * len(filters),
            "conv_strides": (2,) * len(filters),
            "conv_pads": ("same",) * len(filters),
        }
        regressor = GaussianConvRegressor(
            input_shape=space["box"], output_dim=1, **(defaults | given)
        )
        super().__init__(regressor, Features(space), arguments)
