"""Failure records of earlier releases."""

import numpy as np

from ...checks import Array


def record_columns(kind: str, xs: Array, ys: Array) -> dict[str, Array]:
    """The columns of a failure's record that does not list them, and has all in two matrices."""
    if kind not in ("Critic", "Policy"):
        return {"xs": xs, "ys": ys}
    if xs.ndim != 2 or ys.ndim != 2 or ys.shape[1] < (5 if kind == "Critic" else 2):
        raise ValueError(f"xs and ys have the shapes {xs.shape} and {ys.shape}")
    valid = np.ones(len(xs), bool)
    if kind == "Policy":
        return {"observations": xs, "actions": ys[:, :-1], "advantages": ys[:, -1], "valid": valid}
    observations, next_observations = np.hsplit(xs, 2)
    terminated, ends, ratios, new = ys[:, -4:].T
    return {
        "observations": observations,
        "next_observations": next_observations,
        "rewards": ys[:, :-4],
        "terminated": terminated != 0,
        "ends": ends != 0,
        "valid": valid,
        "new": new != 0,
        "ratios": ratios,
    }
