"""Looks inside environments: through their wrappers, and into the members of a vector."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

_ADMIT, _RUN = "baselines_fit_admit", "baselines_fit_run"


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


def time_limit_of(env: Any) -> int:
    """Return the steps that its `TimeLimit` allows, or 0 if it has none."""
    limits = (vars(layer) for layer in layers_of(env) if is_a(layer, "TimeLimit"))
    return min((each.get("_max_episode_steps", 0) for each in limits), default=0)


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs")


def own_action_space(env: Any) -> Any:
    """Return the space of one action, also for a vector of environments."""
    return env.single_action_space if hasattr(env, "single_action_space") else env.action_space


def action_space_of(env: Any) -> Any:
    """Return the space of one action, with the bounds that a ClipAction wrapper hides."""
    space = own_action_space(env)
    clipper = find_wrapper(env, "ClipAction")
    if clipper is not None and clipper.action_space is env.action_space:
        return action_space_of(clipper.env)
    if _has_members(env) and space is own_action_space(env.unwrapped):
        return Members(env).map(action_space_of, [0])[0]
    return space


class Members:
    """Runs functions on the single environments of a list or a vector, wherever they live.

    A batched simulator has none.
    """

    def __init__(self, envs: Any) -> None:
        self._remote: Any = None
        self.local: Sequence[Any] = []
        if isinstance(envs, list):
            self.local = envs
        elif _has_members(envs) and is_a(envs.unwrapped, "SyncVectorEnv"):
            self.local = envs.unwrapped.envs
        elif _has_members(envs):
            self._remote = remote = envs.unwrapped
            remote.set_attr(_ADMIT, [partial(_admit, number) for number in range(remote.num_envs)])
            remote.call(_ADMIT)
        self.count = len(self.local) if self._remote is None else self._remote.num_envs

    def map(
        self,
        function: Callable[..., Any],
        which: Sequence[int] | None = None,
        *columns: Iterable[Any],
    ) -> list[Any]:
        """Call the function on these members, by default all, each with its entry of a column."""
        numbers = range(self.count) if which is None else which
        if self._remote is None:
            return list(map(function, (self.local[number] for number in numbers), *columns))
        arguments = {number: own for number, *own in zip(numbers, *columns, strict=True)}
        results = self._remote.call(_RUN, function, arguments)
        return [results[number] for number in numbers]


def _has_members(env: Any) -> bool:
    return is_a(getattr(env, "unwrapped", None), "SyncVectorEnv", "AsyncVectorEnv")


def _admit(number: int) -> None:
    """In a worker of an AsyncVectorEnv, which only calls methods, add one that takes a function."""
    import gymnasium

    def run(env: Any, function: Callable[..., Any], arguments: Mapping[int, Any]) -> Any:
        return function(env, *arguments[number]) if number in arguments else None

    setattr(gymnasium.Env, _RUN, run)
