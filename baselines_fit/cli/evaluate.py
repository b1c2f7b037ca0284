"""Run a trained policy for whole episodes, and print their returns."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..envs.making import without_module
from ..errors import NotDoneError, warn
from ..runs.resuming import saved_settings
from ..trainer.evaluate import evaluate, record_video
from ..trainer.loading import load_policy
from ..trainer.settings import KEYWORDS
from . import flags, outputs
from .terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_policy(parser)
    add("--episodes", type=int, default=10, metavar="N", help="default: 10")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--sample", action="store_true", help="draw the actions, as training does")
    add("--video", type=Path, metavar="FILE", help="write the first episode as MP4")
    add("--record", type=Path, metavar="FILE", help="write the episodes as a rollouts file")
    add("--env", metavar="ENV", help="a Gymnasium id; default: the run's")
    meaning = "an argument of the environment, over the run's"
    flags.add_setting(parser, replace(KEYWORDS["env_kwargs"], help=meaning))
    wrapping = parser.add_mutually_exclusive_group()
    flags.add_setting(wrapping, KEYWORDS["wrappers"])
    meaning = "go without the run's wrappers"
    wrapping.add_argument(
        "--no-wrappers", action="store_const", const=[], dest="wrappers", help=meaning
    )
    flags.add_limit(parser)


def run(options: argparse.Namespace) -> None:
    episodes = checks.integer("--episodes", options.episodes)
    seed = checks.integer("--seed", options.seed, 0)
    if options.video is not None:
        outputs.require_replaceable(options.video, outputs.VIDEO)
    if options.record is not None:
        outputs.require_replaceable(options.record, outputs.ROLLOUTS)
    policy = load_policy(options.run, options.max_bytes, options.best)
    env, env_kwargs = _environment(options)
    arguments = {"seed": seed, "sample": options.sample, "env_kwargs": env_kwargs}
    arguments["wrappers"] = options.wrappers
    flags.find_named_modules(options)
    if options.video is not None:
        record_video(policy, env, options.video, **arguments)
    returns, lengths = evaluate(policy, env, episodes=episodes, record=options.record, **arguments)
    if not np.isfinite(returns).any():
        raise NotDoneError("no episode had a finite return")

    rows = [
        [name, *(float(figure(array)) for figure in (np.mean, np.std, np.min, np.max))]
        for name, array in (("Return", returns), ("Length", lengths))
    ]
    actions = "sampled" if options.sample else "most likely"
    print(f"Episodes of {checks.printable(env)}: {episodes}, with the {actions} actions")
    print_table(["", "Mean", "Std", "Min", "Max"], rows)
    if options.video is not None:
        print(f"The video is {checks.printable(options.video)}")
    if options.record is not None:
        print(f"The episodes are in {checks.printable(options.record)}")


def _environment(options: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    given = options.env_kwargs or {}
    folder = options.run if options.run.is_dir() else options.run.parent
    try:
        settings = saved_settings(folder) if (folder / "variant.json").exists() else {}
    except ValueError as error:
        if options.env is None:
            raise ValueError(f"{error}; pass --env") from None
        warn(f"{error}; so the environment has only the arguments of --env-arg")
        settings = {}
    own = without_module(str(settings.get("env")))
    if options.env is not None and without_module(options.env) != own:
        return options.env, given
    if not settings:
        raise ValueError(f"{folder} has no variant.json to name the environment; pass --env")
    if "environment" in settings or not isinstance(settings.get("env"), str):
        raise ValueError(
            f"the run in {folder} did not name its environment by an id; pass --env, or call "
            "baselines_fit.evaluate with the function that made it"
        )
    # Gymnasium's bridges to the old Gym make whatever their argument names.
    imports = ":" in settings["env"] or settings["env"].startswith("GymV")
    if imports and options.env is None:
        flag = f"--env {shlex.quote(settings['env'])}"
        raise ValueError(
            f"the run's environment would import a module; pass {flag} if you trust it"
        )
    return options.env or settings["env"], {**settings["env_kwargs"], **given}
