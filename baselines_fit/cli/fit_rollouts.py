"""`fit` on rollouts: for each iteration, predict, log how well that went, then fit."""

from pathlib import Path
from typing import Any

from ..baselines.critic.critic import Critic
from ..baselines.names import BASELINES
from ..logs.episodes import record_episodes, record_explained_variance
from ..parallel.group import Group, announcing_errors
from ..paths.returns import add_returns
from ..paths.rollouts import read_rollouts
from ..training.run import RunOptions, open_run

DEFAULTS: dict[str, Any] = {"baseline": "value", "discount": 0.99}
SHOWN = ("AverageReturn", "ExplainedVariance", "vf_RolledBack", "vf_FitTime")


def read(file: Path, max_bytes: int, settings: dict[str, Any]) -> list[list[Any]]:
    """Return the file's iterations that have paths, if the chosen baseline can fit them."""
    if file.suffix.lower() in (".csv", ".tsv", ".txt") and file.exists():
        raise ValueError(f"{file} is a table, so --target must name the column to predict")
    iterations = [paths for paths in read_rollouts(file, max_bytes=max_bytes) if paths]
    if not iterations:
        raise ValueError(f"{file} holds no episodes")
    # A baseline that cannot take these observations is refused before anything is written.
    BASELINES[settings["baseline"]](_observation_shape(iterations), seed=0)
    return iterations


def _observation_shape(iterations: list[list[Any]]) -> tuple[int, ...]:
    first_path = iterations[0][0]
    return first_path["observations"].shape[1:]


def _return_and_length(path: Any) -> tuple[float, int]:
    rewards = path["rewards"]
    return float(rewards.sum(dtype=float)), len(rewards)


def fit(group: Group, options: RunOptions, iterations: list[list[Any]]) -> list[Any]:
    """Fit this rank's share of each iteration's paths, and return the rows that were logged."""
    settings = options.settings
    with open_run(options, group) as run, announcing_errors(group):
        kind = BASELINES[settings["baseline"]]
        arguments = {"seed": settings["seed"], "group": group, "logger": run.logger}
        if kind is Critic:
            arguments["discount"] = settings["discount"]
        baseline = kind(_observation_shape(iterations), **arguments)

        def iteration(number: int) -> None:
            paths = iterations[number][group.rank :: group.size]
            if kind is not Critic:  # A critic makes its own targets from the rewards.
                add_returns(paths, settings["discount"])
            episodes = [_return_and_length(path) for path in paths]
            record_episodes(run.logger, episodes, group)
            baseline.fit(paths)
            record_explained_variance(run.logger)

        run.execute(iteration, len(iterations), {"baseline": baseline})
        run.save(model=baseline)
    return list(run.rows)
