"""Makes the environments that the trainer is given, and describes them for the run's settings."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import is_from_users_code
from .masks import holds_mask, mask_in
from .spaces import describe
from .wrappers import Members, is_a, is_vector, layers_of
from .wrapping import Wrapper, wrapped

_NOT_DYNAMICS = ("seed", "render_mode")


@dataclass(frozen=True)
class Source:
    """Where environments come from. ``env`` is an id, a function, or an environment itself."""

    env: Any
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[Wrapper] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked lacks the ids that this process has registered."""
        import gymnasium

        spec = gymnasium.registry.get(self.env) if isinstance(self.env, str) else None
        return _unpickled_source, (spec, self.env, self.env_kwargs, self.wrappers)

    @property
    def is_made(self) -> bool:
        """Whether ``env`` is an environment, of which no more can be made."""
        return hasattr(self.env, "step") and not isinstance(self.env, type)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Give an environment in its wrappers, and close it unless it was the caller's."""
        if self.is_made and self.env_kwargs:
            raise ValueError("env_kwargs needs an id or a function as env, and not an environment")
        env = self.env if self.is_made else _made(self.env, self.env_kwargs)
        try:
            for wrapper in self.wrappers:
                env = wrapped(env, wrapper)
            require_one_agent(env)
            if is_vector(env) and not hasattr(env, "single_action_space"):
                raise TypeError(
                    "a vector environment must have Gymnasium's interface, with a "
                    f"single_action_space, got {env}"
                )
            yield env
        finally:
            if not self.is_made:
                env.close()

    @contextmanager
    def opened_many(self, count: int) -> Iterator[list[Any]]:
        """Give so many separate environments, or the one if it is a vector."""
        with ExitStack() as stack:
            envs = [stack.enter_context(self.opened())]
            describe(envs[0])  # Spaces past a limit are refused before more are made.
            if not is_vector(envs[0]):
                envs += [stack.enter_context(self.opened()) for _ in range(count - 1)]
            if not are_separate(Members(envs[0]).local):
                raise ValueError(
                    "the vector has the same environment twice; make a new one for each"
                )
            if not are_separate(envs):
                raise ValueError(
                    f"env gave the same environment twice, and {count} separate ones are needed; "
                    "make a new one at each call, or pass envs=1"
                )
            yield envs

    def try_arguments(self) -> None:
        """Take a step in a spare environment, since many use an argument only then."""
        if not (isinstance(self.env, str) and self.env_kwargs):
            return
        with replace(self, wrappers=()).opened() as spare:
            try:
                given = spare.reset(seed=0)
                # An environment with masks may refuse a random action.
                if not holds_mask(spare) and all(mask_in(each) is None for each in given):
                    spare.step(spare.action_space.sample())
            except (TypeError, ValueError, LookupError) as error:
                arguments = dict(self.env_kwargs)
                raise ValueError(f"{self.env} cannot step with {arguments}: {error}") from error


def _unpickled_source(spec: Any, *arguments: Any) -> Source:
    import gymnasium

    if spec is not None:
        gymnasium.registry.setdefault(spec.id, spec)
    return Source(*arguments)


def without_module(name: str) -> str:
    """Return the id in ``module:id``, which names the same environment."""
    return re.sub(r"^[\w.]+:(?![/\\])", "", name)


def require_one_agent(env: Any) -> None:
    if hasattr(env, "possible_agents") and not is_vector(env):
        raise TypeError(
            f"{type(env).__name__} is a PettingZoo environment, with several agents, and train and "
            "evaluate run one; wrap it as a Gymnasium environment for one agent, or as a vector "
            "with a member for each agent that shares the policy, or give a Critic your own loop"
        )


def normalizing_wrapper(env: Any) -> str | None:
    """Name a wrapper that rescales by statistics which it keeps changing, if there is one."""
    for layer in layers_of(env):
        is_normalizer = is_a(layer, "NormalizeObservation", "NormalizeReward")
        if is_normalizer and getattr(layer, "update_running_mean", True):
            return type(layer).__name__
    return None


def are_separate(envs: Sequence[Any]) -> bool:
    return len({id(getattr(each, "unwrapped", each)) for each in envs}) == len(envs)


def _made(env: Any, env_kwargs: Mapping[str, Any]) -> Any:
    import gymnasium

    if callable(env):
        return env(**env_kwargs)
    if not isinstance(env, str):
        raise TypeError(f"env must be a Gymnasium id, or a function that makes one, got {env!r}")
    try:
        return gymnasium.make(env, **env_kwargs)
    except Exception as error:
        if is_from_users_code(error, trusted=["gymnasium"]):
            raise
        raise ValueError(_why_not_made(env, env_kwargs, error)) from None


def _why_not_made(env: str, env_kwargs: Mapping[str, Any], error: Exception) -> str:
    import gymnasium

    if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
        message = f"the environment {env!r} needs a package that is missing: {error}"
        if "mujoco" in str(error).lower():
            message += '; for MuJoCo, pip install ".[mujoco]" in a clone'
        return message
    if isinstance(error, gymnasium.error.Error):
        return (
            f"the environment {env!r} is unknown: {error} Give a Gymnasium id such as CartPole-v1, "
            "or module:id for one that a module registers"
        )
    return f"{env} cannot be made with {dict(env_kwargs)}: {error!r}"


def describe_environment(env: Any) -> dict[str, Any]:
    """Its id or class, time limit, wrappers and plain arguments, as JSON.

    The arguments are those given to ``gymnasium.make``, and those of its constructor that it keeps
    as attributes, so an environment that was built directly is described too.
    """
    if (members := Members(env)).count:
        return members.map(describe_environment, [0])[0]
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
