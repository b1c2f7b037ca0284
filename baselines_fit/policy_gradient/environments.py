"""Makes the environments that the trainer is given, and describes them for the run's settings."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from ..paths.wrappers import layers_of

_NOT_DYNAMICS = ("seed", "render_mode")


@contextmanager
def opened_environments(env: Any, count: int, env_kwargs: Mapping[str, Any]) -> Iterator[list[Any]]:
    """Give this many separate environments, and close them afterwards."""
    with ExitStack() as stack:
        envs = [stack.enter_context(closing(_made(env, env_kwargs))) for _ in range(count)]
        require_single(envs[0])
        if len({id(getattr(each, "unwrapped", each)) for each in envs}) < count:
            raise ValueError(
                f"env gave the same environment twice, and {count} separate ones are needed; "
                "make a new one at each call, or pass envs=1"
            )
        yield envs


def try_arguments(env: Any, env_kwargs: Mapping[str, Any]) -> None:
    """Take a step in a spare environment, since many use an argument only then."""
    if callable(env) or not env_kwargs:
        return
    with opened_environments(env, 1, env_kwargs) as (spare,):
        try:
            spare.reset(seed=0)
            spare.step(spare.action_space.sample())
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"{env} cannot step with {dict(env_kwargs)}: {error}") from error


def require_single(env: Any) -> None:
    if hasattr(env, "num_envs"):
        raise ValueError(f"env must be a single environment, and not a vector of them, got {env}")


def _made(env: Any, env_kwargs: Mapping[str, Any]) -> Any:
    import gymnasium

    if callable(env):
        return env(**env_kwargs)
    if not isinstance(env, str):
        raise TypeError(f"env must be a Gymnasium id, or a function that makes one, got {env!r}")
    try:
        return gymnasium.make(env, **env_kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        message = f"the environment {env!r} needs a package that is missing: {error}"
        if "mujoco" in str(error).lower():
            message += '; for MuJoCo, pip install ".[mujoco]" in a clone'
        raise ValueError(message) from None
    except (gymnasium.error.Error, ValueError, KeyError, AssertionError) as error:
        if env_kwargs and not isinstance(error, gymnasium.error.UnregisteredEnv):
            raise ValueError(f"{env} cannot be made with {dict(env_kwargs)}: {error!r}") from None
        raise ValueError(
            f"the environment {env!r} is unknown: {error} Give a Gymnasium id such as CartPole-v1, "
            "or module:id for one that a module registers"
        ) from None


def describe_environment(env: Any) -> dict[str, Any]:
    """Its id or class, time limit, wrappers and plain arguments, as JSON.

    The arguments are those given to ``gymnasium.make``, and those of its constructor that it keeps
    as attributes, so an environment that was built directly is described too.
    """
    inner = getattr(env, "unwrapped", env)
    spec = getattr(inner, "spec", None)
    parameters = inspect.signature(type(inner).__init__).parameters
    kept = {name: value for name, value in vars(inner).items() if name in parameters}
    arguments = _plain({**getattr(spec, "kwargs", {}), **kept})

    wrappers = []
    for wrapper in list(layers_of(env))[:-1]:
        wrappers.append(type(wrapper).__name__)
        # A TimeLimit shows its limit in the spec, but only if the environment has one.
        limit = vars(wrapper).get("_max_episode_steps")
        if limit is not None:
            arguments.setdefault("max_episode_steps", int(limit))
    return {"id": getattr(spec, "id", type(inner).__name__), **arguments, "wrappers": wrappers}


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and the text. Other values would be described differently in each process."""
    plain = {}
    for name, given in arguments.items():
        value = given.item() if isinstance(given, np.generic) else given
        if isinstance(value, float) and not math.isfinite(value):
            value = str(value)
        if isinstance(value, int | float | str) and name not in _NOT_DYNAMICS:
            plain[name] = value
    return plain
