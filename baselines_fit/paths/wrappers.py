"""Looks through a Gymnasium environment's wrappers, without importing Gymnasium."""

from collections.abc import Iterator
from typing import Any


def layers_of(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the environment that they wrap."""
    inner = getattr(env, "unwrapped", env)
    yield env
    while env is not inner and hasattr(env, "env"):
        env = env.env
        yield env


def is_a(value: Any, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def find_wrapper(env: Any, *class_names: str) -> Any:
    """Return the outermost wrapper of one of these classes, or None."""
    return next((layer for layer in layers_of(env) if is_a(layer, *class_names)), None)


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs")


def own_action_space(env: Any) -> Any:
    """Return the space of one action, also for a vector of environments."""
    return env.single_action_space if hasattr(env, "single_action_space") else env.action_space


def action_space_of(env: Any) -> Any:
    """Return the space of one action, with the bounds that a ClipAction wrapper hides."""
    clipper = find_wrapper(env, "ClipAction")
    is_hidden = clipper is not None and clipper.action_space is env.action_space
    return action_space_of(clipper.env) if is_hidden else own_action_space(env)
