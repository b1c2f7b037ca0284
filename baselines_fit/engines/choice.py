"""Chooses an engine, and builds it on first use."""

from functools import lru_cache
from itertools import dropwhile

from .. import checks
from ..networks.convolution import Convolution, Image
from ..networks.layers import Dense, Layer, Tower, UsersNetwork
from ..networks.network import Network
from .base import Engine

ENGINES = ("auto", "fused", "pytensor", "theano")


def engine_name(requested: str, network: Network) -> str:
    """Check the ``engine`` argument against a network, and resolve "auto"."""
    checks.choice("engine", requested, ENGINES)
    fusable = all(map(_is_fusable, filter(None, [network.mean, network.std])))
    if requested == "fused" and not fusable:
        raise ValueError(
            "engine='fused' runs only the built-in layers, with named nonlinearities and a linear "
            "dense layer last; use 'auto', 'pytensor' or 'theano' for this network"
        )
    if requested == "auto":
        return "fused" if fusable else "pytensor"
    return requested


def build_engine(name: str, network: Network, dtype: str) -> Engine:
    """Return an engine. Equal networks share one, with its compiled functions.

    A network that holds a user's code gets its own, since that code may change or be unhashable.
    """
    has_code = any(map(_holds_code, network.mean + network.std))
    return (_new_engine if has_code else _shared_engine)(name, network, dtype)


def _is_fusable(tower: Tower) -> bool:
    """A fused tower ends in a linear dense layer. An image meets convolutions, and then one too."""
    last = tower[-1]
    if any(map(_holds_code, tower)) or not isinstance(last, Dense) or last.activation != "identity":
        return False
    if not isinstance(tower[0], Image):
        return True
    after = next(dropwhile(lambda layer: isinstance(layer, Convolution), tower[1:]))
    return isinstance(tower[1], Convolution) and isinstance(after, Dense)


def _holds_code(layer: Layer) -> bool:
    return isinstance(layer, UsersNetwork) or callable(layer.activation)


def _new_engine(name: str, network: Network, dtype: str) -> Engine:
    # Numba and the graph libraries are slow to import, so each waits until it is needed.
    name = engine_name(name, network)
    if name == "fused" and network.branches:
        from .branched import BranchedEngine

        return BranchedEngine(network, dtype)
    if name == "fused":
        from .fused.engine import FusedEngine

        return FusedEngine(network, dtype)
    from .graph.engine import GraphEngine

    return GraphEngine(network, dtype, name)


_shared_engine = lru_cache(maxsize=32)(_new_engine)
