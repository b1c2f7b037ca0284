"""A model's committed state in shared variables, for users' own graphs."""

from typing import Any

import numpy as np

from ...checks import Array
from ...compiling import symbolic
from ...networks.gaussian import log_density
from ...networks.network import Network
from ...stats.normalization import Normalization
from .layers import network_graph


class Mirror:
    """Holds one graph library's shared variables for a network's parameters and constants."""

    def __init__(
        self, library: str, network: Network, params: Array, constants: Normalization
    ) -> None:
        self.library = symbolic.load(library)
        self.network = network
        self.params = self.library.shared(params, "params")
        self.constants = {
            name: self.library.shared(value, name) for name, value in constants._asdict().items()
        }

    def follow(self, params: Array, constants: Normalization) -> None:
        """Set the shared variables, so that graphs built earlier use the new state."""
        self.params.set_value(np.array(params))
        for name, value in constants._asdict().items():
            self.constants[name].set_value(np.array(value))

    def log_likelihood(self, x: Any, y: Any, clip: float | None) -> Any:
        """Return the graph of each row's log density, for variables in the data's own units."""
        tensor = self.library.tensor
        constants = Normalization(
            **{name: self.library.along_rows(row) for name, row in self.constants.items()}
        )
        x = x.reshape((x.shape[0], self.network.inputs))
        x = (x - constants.x_mean) / constants.x_std
        if clip is not None:
            x = tensor.clip(x, -np.float64(clip), np.float64(clip))
        x = tensor.cast(x, self.params.dtype)

        outputs = network_graph(self.network, x, self.network.split(self.params), tensor)
        mean = outputs[:, : self.network.outputs] * constants.y_std + constants.y_mean
        log_std = outputs[:, self.network.outputs :] + tensor.log(constants.y_std)
        y = y.reshape((y.shape[0], self.network.outputs))
        return log_density(y, mean, log_std, tensor).sum(axis=1)
