"""Gives Stable-Baselines3's on-policy algorithms a baseline's advantages in place of their own."""

try:
    import stable_baselines3  # noqa: F401
except ImportError as error:
    raise ImportError(
        "BaselineCallback needs Stable-Baselines3: pip install stable-baselines3"
    ) from error

from .callback import BaselineCallback

__all__ = ["BaselineCallback"]
