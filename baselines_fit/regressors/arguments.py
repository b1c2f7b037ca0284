"""Checks a regressor's arguments, and makes the network and the learner that they describe."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import checks
from ..engines.choice import engine_name
from ..networks.layers import Dense, Nonlinearity, Shape, Tower, UsersNetwork, checked_nonlinearity
from ..networks.network import Network, StdKind
from ..optimizers.lbfgs import LbfgsOptimizer
from ..optimizers.penalty_lbfgs import PenaltyLbfgsOptimizer
from .gaussian_learner import GaussianLearner

# This builds a tower from its hidden sizes, its nonlinearity and its number of outputs.
TowerMaker = Callable[[Shape, Nonlinearity, int], Tower]


def checked_network(arguments: Mapping[str, Any], shape: Shape, make_tower: TowerMaker) -> Network:
    outputs = checks.integer("output_dim", arguments["output_dim"])
    learn_std = checks.flag("learn_std", arguments["learn_std"])
    std_kind = _std_kind(arguments)
    hidden = checks.integers("hidden_sizes", arguments["hidden_sizes"])
    std_hidden = checks.integers("std_hidden_sizes", arguments["std_hidden_sizes"])
    activation = checked_nonlinearity("hidden_nonlinearity", arguments["hidden_nonlinearity"])
    std_activation = activation
    if arguments["std_nonlinearity"] is not None:
        std_activation = checked_nonlinearity("std_nonlinearity", arguments["std_nonlinearity"])
    if std_kind == "shared" and not learn_std:
        raise ValueError("std_share_network=True needs learn_std=True: the shared layers train")

    if arguments["mean_network"] is None:
        mean = make_tower(hidden, activation, 2 * outputs if std_kind == "shared" else outputs)
    elif std_kind == "shared":
        raise ValueError("std_share_network=True needs the built-in network, got a mean_network")
    else:
        mean = (UsersNetwork(arguments["mean_network"], shape, outputs),)
    std = make_tower(std_hidden, std_activation, outputs) if std_kind == "network" else ()
    init_std = checks.number("init_std", arguments["init_std"], 1e-12)
    return Network(math.prod(shape), outputs, mean, std_kind, std, learn_std, init_std)


def _std_kind(arguments: Mapping[str, Any]) -> StdKind:
    shared = checks.flag("std_share_network", arguments["std_share_network"])
    adaptive = checks.flag("adaptive_std", arguments["adaptive_std"])
    if shared:
        return "shared"
    return "network" if adaptive else "vector"


def checked_learner(arguments: Mapping[str, Any], network: Network) -> GaussianLearner:
    use_trust_region = checks.flag("use_trust_region", arguments["use_trust_region"])
    step_size = checks.number("step_size", arguments["step_size"])
    preserve_outputs = checks.flag("preserve_outputs", arguments["preserve_outputs"])
    if preserve_outputs and not isinstance(network.mean[0], Dense):
        raise ValueError("preserve_outputs=True needs the built-in MLP, whose layers it rewrites")
    optimizer = arguments["optimizer"]
    if optimizer is None:
        optimizer = PenaltyLbfgsOptimizer() if use_trust_region else LbfgsOptimizer()
    return GaussianLearner(
        network=network,
        engine_name=engine_name(arguments["engine"], network),
        dtype=checks.float_dtype(arguments["dtype"]),
        optimizer=optimizer,
        step_size=step_size if use_trust_region else None,
        normalize_inputs=checks.flag("normalize_inputs", arguments["normalize_inputs"]),
        normalize_outputs=checks.flag("normalize_outputs", arguments["normalize_outputs"]),
        clip_inputs=checks.optional_number("clip_inputs", arguments["clip_inputs"]),
        preserve_outputs=preserve_outputs,
        batchsize=checks.optional_integer("batchsize", arguments["batchsize"]),
        subsample_factor=checks.number(
            "subsample_factor", arguments["subsample_factor"], 0, 1, closed="]"
        ),
    )
