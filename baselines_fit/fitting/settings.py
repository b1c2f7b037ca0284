"""A model's constructor arguments as JSON, and its file's arrays."""

import json
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np

from ..checks import Array
from ..optimizers.adam import AdamOptimizer, FirstOrderOptimizer
from ..optimizers.base import Optimizer
from ..optimizers.conjugate_gradient import ConjugateGradientOptimizer
from ..optimizers.lbfgs import LbfgsOptimizer
from ..optimizers.penalty_lbfgs import PenaltyLbfgsOptimizer
from ..storage.migrations import current_version
from ..storage.state_dicts import prefixed

STATE_PREFIX = "state."
_OPTIMIZERS = {
    kind.__name__: kind
    for kind in (
        AdamOptimizer,
        FirstOrderOptimizer,
        ConjugateGradientOptimizer,
        LbfgsOptimizer,
        PenaltyLbfgsOptimizer,
    )
}


def encode(value: Any) -> Any:
    """Plain JSON values. Code, which a file cannot hold, leaves only its name."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [encode(item) for item in value]
    if type(value) in _OPTIMIZERS.values() and is_dataclass(value) and isinstance(value, Optimizer):
        return {"optimizer_class": type(value).__name__, **asdict(value)}
    return {"code": getattr(value, "__qualname__", type(value).__qualname__)}


def decode(settings: Mapping[str, Any], code: dict[str, Any]) -> dict[str, Any]:
    """The arguments again. What they take of ``code`` is removed from it."""
    arguments = dict(settings)
    for name, value in settings.items():
        if not isinstance(value, dict) or name in ("env_spec", "action_space"):
            continue
        if "optimizer_class" in value:
            fields = dict(value)
            arguments[name] = _OPTIMIZERS[fields.pop("optimizer_class")](**fields)
        elif "code" not in value:
            arguments[name] = decode(value, code)
        elif name in code:
            arguments[name] = code.pop(name)
        else:
            raise ValueError(
                f"its {name} was code ({value['code']}), which a file cannot hold; "
                f"pass it again, as in load(file, {name}=...)"
            )
    return arguments


def file_arrays(
    kind: str, settings: Mapping[str, Any], state: Mapping[str, Array]
) -> dict[str, Array]:
    return {
        "format_version": np.array(current_version(kind)),
        "model": np.array(kind),
        "settings": np.array(json.dumps(encode(settings))),
        **prefixed(STATE_PREFIX, state),
    }
