"""Chooses an engine, and builds it on first use."""

from functools import lru_cache

from .. import checks
from ..networks.convolution import ConvNet
from ..networks.mlp import MLP
from ..networks.network import Network, Tower
from .base import Engine

ENGINES = ("auto", "fused", "pytensor", "theano")


def engine_name(requested: str, network: Network) -> str:
    """Check the ``engine`` argument against a network, and resolve "auto"."""
    checks.choice("engine", requested, ENGINES)
    fusable = all(map(_is_fusable, network.towers))
    if requested == "fused" and not fusable:
        raise ValueError(
            "engine='fused' runs only the built-in layers, with named nonlinearities; "
            "use 'auto', 'pytensor' or 'theano' for this network"
        )
    if requested == "auto":
        return "fused" if fusable else "pytensor"
    return requested


def build_engine(name: str, network: Network, dtype: str) -> Engine:
    """Return an engine. Equal networks share one, with its compiled functions.

    A network that holds a user's code gets its own, since that code may change or be unhashable.
    """
    if all(_has_named_nonlinearity(tower) for tower in network.towers):
        return _shared_engine(name, network, dtype)
    return _new_engine(name, network, dtype)


def _is_fusable(tower: Tower) -> bool:
    has_convolutions = isinstance(tower, ConvNet) and len(tower.layers) > 0
    return (isinstance(tower, MLP) or has_convolutions) and _has_named_nonlinearity(tower)


def _has_named_nonlinearity(tower: Tower) -> bool:
    return isinstance(getattr(tower, "nonlinearity", None), str)


def _new_engine(name: str, network: Network, dtype: str) -> Engine:
    # Numba and the graph libraries are slow to import, so each waits until it is needed.
    if name == "fused":
        from .fused.engine import FusedEngine

        return FusedEngine(network, dtype)
    from .graph.engine import GraphEngine

    return GraphEngine(network, dtype, name)


_shared_engine = lru_cache(maxsize=32)(_new_engine)
