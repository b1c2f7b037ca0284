"""A model's committed state in shared variables, for users' own graphs."""

from typing import Any

import numpy as np

from ... import symbolic
from ...checks import Array
from ...networks.gaussian import log_density
from ...networks.network import Network
from ...stats.normalization import Normalization


class Mirror:
    def __init__(
        self, library: str, network: Network, params: Array, constants: Normalization
    ) -> None:
        self.library, self.network = symbolic.load(library), network
        values = {"params": params, **constants._asdict()}
        self.variables = [self.library.shared(value, name) for name, value in values.items()]

    def follow(self, params: Array, constants: Normalization) -> None:
        for variable, value in zip(self.variables, (params, *constants), strict=True):
            variable.set_value(np.array(value))

    def log_likelihood(self, x: Any, y: Any, clip: float | None) -> Any:
        tensor, params = self.library.tensor, self.variables[0]
        x_mean, x_std, y_mean, y_std = map(self.library.along_rows, self.variables[1:])
        x = (x.reshape((x.shape[0], self.network.inputs)) - x_mean) / x_std
        x = x if clip is None else tensor.clip(x, -np.float64(clip), np.float64(clip))
        arrays = self.network.split(params)
        mean, log_std = self.network.build(tensor.cast(x, params.dtype), arrays, self.library)
        y = y.reshape((y.shape[0], self.network.outputs))
        density = log_density(y, mean * y_std + y_mean, log_std + tensor.log(y_std), tensor)
        return density.sum(axis=1)
