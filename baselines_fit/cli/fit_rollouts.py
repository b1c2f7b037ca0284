"""`fit` on rollouts: iteration by iteration, or on a single batch until it stops improving."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..critics import BASELINES
from ..critics.critic import Critic
from ..data.advantages import add_advantages
from ..data.returns import add_returns
from ..data.rollouts import read_rollouts
from ..data.rollouts.minari import minari_folder, minari_space
from ..envs import spaces
from ..envs.nested import map_nested
from ..envs.wrappers import is_a
from ..errors import warn
from ..logs.episodes import record_episodes, record_explained_variance
from ..parallel.group import Group
from ..runs.held_out import HeldOutEpisodes
from ..runs.hooks import EarlyStopping
from ..runs.run import Run, RunOptions, open_run
from .fit_settings import STOPPING, VALIDATION

SHOWN = ("AverageReturn", "ExplainedVariance", "ValidationLoss", "vf_RolledBack", "vf_FitTime")

_PATIENCE = 10
_MOST_EPOCHS = 300
_LEAST_TO_SPARE_ONE = 10  # A single batch then has other episodes both to fit and to hold out.
_UNCHECKED_EPOCHS = 20  # This many are run where no episode can be held out.


class Data(NamedTuple):
    """The iterations that have paths, and the space of their observations."""

    iterations: list[list[Any]]
    space: spaces.Space
    bootstrapped: bool  # Whether a path that did not terminate ends in the baseline's own value.


def read(file: Path, max_bytes: int, settings: dict[str, Any]) -> Data:
    """Return the file's rollouts, if the chosen baseline can fit them."""
    if file.suffix.lower() in (".csv", ".tsv", ".txt") and file.exists():
        raise ValueError(f"{file} is a table, and needs --target to name the column to predict")
    recorded = read_rollouts(file, time_limit=settings["time_limit"], max_bytes=max_bytes)
    iterations = [paths for paths in recorded if paths]
    if not iterations:
        raise ValueError(f"{file} holds no episodes")
    folder = minari_folder(file)
    first_path = iterations[0][0]
    observed = first_path["observations"].shape[1:] if folder is None else minari_space(folder)
    for name in settings["ignore"]:
        observed = _without(observed, name, name.split("."))
    # A baseline that cannot take these observations is refused before anything is written.
    BASELINES[settings["baseline"]](observed, seed=0)
    is_critic = settings["baseline"] == "critic"
    cuts = [path.get("cut", False) for paths in iterations for path in paths]
    # Where only the end of the file cuts an episode, the others can still give whole returns.
    least_paths = 2 if len(iterations) > 1 else _LEAST_TO_SPARE_ONE
    if len(iterations[-1]) >= least_paths:
        cuts.pop()
    return Data(iterations, spaces.describe(observed), is_critic or any(cuts))


def _without(space: Any, name: str, keys: list[str]) -> Any:
    """Return a Dict space without the part that these keys lead to."""
    parts = dict(space.spaces) if is_a(space, "Dict") else {}
    key, inner = (".".join(keys), []) if ".".join(keys) in parts else (keys[0], keys[1:])
    if key not in parts:
        raise ValueError(f"--ignore must name a part of a Dict of observations, got {name!r}")
    if inner:
        parts[key] = _without(parts[key], name, inner)
    else:
        del parts[key]
    if not parts:
        raise ValueError(f"--ignore {name} leaves nothing of its Dict")
    return type(space)(list(parts.items()))


def completed(settings: Mapping[str, Any], data: Data, resuming: bool) -> dict[str, Any]:
    """Return the settings to record. Those of `STOPPING` are there only if they apply."""
    given = [name for name in STOPPING if settings[name] is not None]
    # A run from before these settings fitted its single batch once, and resumes as it began.
    if len(data.iterations) > 1 or (resuming and settings["validation"] is None):
        if given:
            raise ValueError(
                f"--{given[0]} is for a table, or for rollouts that are a single batch"
            )
        return {name: value for name, value in settings.items() if name not in STOPPING}

    epochs = settings["epochs"]
    patience = settings["patience"]
    share = VALIDATION if settings["validation"] is None else settings["validation"]
    if patience:
        checks.number("--validation", share, 0, 1)
    if share and len(data.iterations[0]) == 1:
        if patience or settings["validation"]:
            raise ValueError("the rollouts are one episode, so none can be held out")
        warn("the rollouts are one episode, so the fit is not scored on any that it has not seen")
        share = 0
    if epochs is None:
        epochs = _MOST_EPOCHS if share else _UNCHECKED_EPOCHS
        patience = (patience or _PATIENCE) if share else None
    return {**settings, "epochs": epochs, "patience": patience, "validation": share}


def fit(group: Group, options: RunOptions, data: Data) -> tuple[list[Any], str]:
    """Fit this rank's share of the paths. Return the rows that were logged, and any last words."""
    settings = options.settings
    with open_run(options, group) as run:
        kind = BASELINES[settings["baseline"]]
        arguments = {"seed": settings["seed"], "group": group, "logger": run.logger}
        if kind is Critic:
            arguments["discount"] = settings["discount"]
        baseline = kind(data.space, **arguments)
        verdict = ""
        if "validation" in settings:
            verdict = _fit_one_batch(run, baseline, data)
        else:
            _fit_in_turn(run, baseline, data)
        run.save(model=baseline)
    return list(run.rows), verdict


def _fit_in_turn(run: Run, baseline: Any, data: Data) -> None:
    """Each fit first logs how well the baseline predicts its paths, which it has not yet seen."""
    episodes = _finished_episodes(data.iterations)

    def iteration(number: int) -> None:
        record_episodes(run.logger, _share(run, episodes[number]), run.group)
        _fit_paths(run, baseline, _own_paths(run, data, data.iterations[number]), data)
        record_explained_variance(run.logger)

    run.execute(iteration, len(data.iterations), {"baseline": baseline})


def _fit_one_batch(run: Run, baseline: Any, data: Data) -> str:
    """Fit again and again, keep the best model by held-out episodes, and say how good it is."""
    settings = run.settings
    (paths,) = data.iterations
    share = settings["validation"]
    count = min(max(round(share * len(paths)), 1), len(paths) - 1) if share else 0
    order = np.random.default_rng(settings["seed"]).permutation(len(paths))
    held_out = _own_paths(run, data, [paths[index] for index in np.sort(order[:count])])
    trained = _own_paths(run, data, [paths[index] for index in np.sort(order[count:])])
    episodes = _share(run, _finished_episodes([paths])[0])

    def epoch(number: int) -> None:
        record_episodes(run.logger, episodes, run.group)
        _fit_paths(run, baseline, trained, data)

    if not count:
        run.execute(epoch, settings["epochs"], {"baseline": baseline})
        return "No episodes were held out, so the model has no score."

    discount = settings["discount"] if data.bootstrapped else None
    scoring = HeldOutEpisodes(baseline, held_out, run.group, discount)
    # With no patience it never stops the run, but it still keeps the best model.
    stopping = EarlyStopping(baseline, settings["patience"] or sys.maxsize)
    objects = {"baseline": baseline, "early_stopping": stopping}
    run.execute(epoch, settings["epochs"], objects, [scoring, stopping])
    figures = scoring.figures()
    words = (
        f"On {count} held-out episodes, the model of iteration {stopping.best_epoch - 1} has a "
        f"root mean squared error of {math.sqrt(figures['ValidationLoss']):.4g}"
    )
    if not math.isnan(figures["ValidationR2"]):
        words += f", and an R² of {figures['ValidationR2']:.3g}"
    if data.bootstrapped and not all(path["terminated"] for path in paths):
        owner = "critic" if isinstance(baseline, Critic) else "baseline"
        words += f". At a time-out, those returns end in the {owner}'s own value"
    return words + "."


def _share(run: Run, items: list[Any]) -> list[Any]:
    return items[run.group.rank :: run.group.size]


def _own_paths(run: Run, data: Data, paths: list[Any]) -> list[Any]:
    """Return this rank's share of the paths, with what does not change from fit to fit."""
    own = _share(run, paths)
    if not data.bootstrapped:
        own = [path for path in own if not path.get("cut", False)]
        add_returns(own, run.settings["discount"])
        return own
    return [p if p["terminated"] or "final_observation" in p else _but_last(p) for p in own]


def _but_last(path: Any) -> dict[str, Any]:
    """Leave out a step that leads nobody knows where. Its own observation then ends the path."""
    steps = {key: path[key] for key in ("observations", "rewards", "steps") if key in path}
    final = map_nested(lambda array: array[-1], path["observations"])
    shorter = map_nested(lambda array: array[:-1], steps)
    return {
        **shorter,
        "terminated": False,
        "cut": path.get("cut", False),
        "final_observation": final,
    }


def _fit_paths(run: Run, baseline: Any, paths: list[Any], data: Data) -> None:
    if data.bootstrapped and not isinstance(baseline, Critic):  # A critic makes its own targets.
        add_advantages(paths, baseline, run.settings["discount"])
    baseline.fit(paths)


def _finished_episodes(iterations: list[list[Any]]) -> list[list[tuple[float, int]]]:
    """Return the return and the length of the episodes that ended in each iteration.

    A recorder's path that was cut goes on in the next one of its environment.
    """
    finished: list[list[tuple[float, int]]] = []
    unfinished: dict[int | None, tuple[float, int]] = {}
    for paths in iterations:
        finished.append([])
        for path in paths:
            env = int(path["grid"][1]) if "grid" in path else None
            total, length = unfinished.pop(env, (0.0, 0))
            first_step = 0 if env is None else path.get("steps", [0])[0]
            if first_step != length:  # It does not go on from that path.
                total, length = (math.nan, int(first_step)) if first_step else (0.0, 0)
            episode = (
                total + float(path["rewards"].sum(dtype=float)),
                length + len(path["rewards"]),
            )
            if path.get("cut", False):
                unfinished[env] = episode
            else:
                finished[-1].append(episode)
    return finished
