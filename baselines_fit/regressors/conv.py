"""The Gaussian regressor for images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import checks
from ..fitting.options import arguments_of
from ..networks.convolution import Image, checked_filters, convnet
from ..networks.layers import Nonlinearity, Shape, Tower
from ..optimizers.base import Optimizer
from ..parallel.group import Group
from ..storage.files import PathLike
from .arguments import checked_learner, checked_network
from .regressor import GaussianRegressor


class GaussianConvRegressor(GaussianRegressor):
    """Convolutions and then an MLP; otherwise as `GaussianMLPRegressor`.

    ``conv_filters``, ``conv_filter_sizes``, ``conv_strides`` and ``conv_pads`` have an entry for
    each layer. A size or a stride is a number or a pair, and a pad may also be "valid", "same" or
    "full". The shorter end of ``input_shape`` is the channels, unless ``data_format`` is
    "channels_first" or "channels_last". Images are not copied to be normalised.
    """

    def __init__(
        self,
        name: str | None,
        input_shape: Sequence[int],
        output_dim: int,
        hidden_sizes: Sequence[int],
        conv_filters: Sequence[int],
        conv_filter_sizes: Sequence[Any],
        conv_strides: Sequence[Any],
        conv_pads: Sequence[Any],
        *,
        data_format: str | None = None,
        mean_network: Any = None,
        hidden_nonlinearity: Nonlinearity = "relu",
        optimizer: Optimizer | None = None,
        use_trust_region: bool = True,
        step_size: float = 0.01,
        learn_std: bool = True,
        init_std: float = 1.0,
        adaptive_std: bool = False,
        std_share_network: bool = False,
        std_hidden_sizes: Sequence[int] = (32, 32),
        std_nonlinearity: Nonlinearity | None = None,
        normalize_inputs: bool = True,
        normalize_outputs: bool = True,
        batchsize: int | None = None,
        subsample_factor: float = 1.0,
        seed: int | None = None,
        dtype: Any = "float32",
        engine: str = "auto",
        threads: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "rollback",
        clip_inputs: float | None = None,
        preserve_outputs: bool = False,
    ) -> None:
        arguments = arguments_of(locals())
        shape = checks.shape("input_shape", arguments["input_shape"])
        filters = checked_filters(
            arguments["conv_filters"],
            arguments["conv_filter_sizes"],
            arguments["conv_strides"],
            arguments["conv_pads"],
        )
        image = Image(shape, data_format)
        channels = image.channels

        def tower(hidden: Shape, activation: Nonlinearity, outputs: int) -> Tower:
            return convnet(image, filters, (*hidden, outputs), activation)

        learner = checked_learner(arguments, checked_network(arguments, shape, tower))
        super().__init__(replace(learner, channels=channels), shape, arguments)
