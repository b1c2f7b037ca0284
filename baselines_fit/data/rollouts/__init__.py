"""Rollout files, which hold episodes end to end in one .npz."""

from .reading import read_rollouts
from .writing import write_rollouts

__all__ = ["read_rollouts", "write_rollouts"]
