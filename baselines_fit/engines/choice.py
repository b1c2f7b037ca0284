"""Chooses an engine, and builds it on first use."""

from functools import lru_cache

from .. import checks
from ..networks.mlp import MLP
from ..networks.network import Network
from .base import Engine

ENGINES = ("auto", "fused", "pytensor", "theano")


def engine_name(requested: str, network: Network) -> str:
    checks.choice("engine", requested, ENGINES)
    fusable = all(isinstance(t, MLP) and isinstance(t.nonlinearity, str) for t in network.towers)
    if requested == "fused" and not fusable:
        raise ValueError(
            "engine='fused' runs only MLPs with named nonlinearities; "
            "use 'auto', 'pytensor' or 'theano' for this network"
        )
    if requested == "auto":
        return "fused" if fusable else "pytensor"
    return requested


def build_engine(name: str, network: Network, dtype: str) -> Engine:
    """Engines hold no state, so equal networks share one, with its compiled functions."""
    plain = all(isinstance(getattr(t, "nonlinearity", None), str) for t in network.towers)
    return (_shared_engine if plain else _new_engine)(name, network, dtype)


def _new_engine(name: str, network: Network, dtype: str) -> Engine:
    if name == "fused":
        from .fused.engine import FusedEngine

        return FusedEngine(network, dtype)
    from .graph.engine import GraphEngine

    return GraphEngine(network, dtype, name)


_shared_engine = lru_cache(maxsize=32)(_new_engine)
