"""Train a policy on a Gymnasium environment, by default with PPO."""

import argparse
from dataclasses import replace

from ..parallel.group import ALONE
from ..policy_gradient.settings import KEYWORDS
from ..policy_gradient.train import train
from ..training.resuming import SEEDS_FILE, resumed_settings
from . import flags, runs, seeds, values

_LENGTHS = ("iterations", "total_steps")
_SEED = replace(KEYWORDS["seed"], default=0)  # `train` itself would draw one.
_SHOWN = (
    "TotalSteps",
    "AverageReturn",
    "ExplainedVariance",
    "vf_FitTime",
    "qf_FitTime",
    "IterationTime",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, such as CartPole-v1 or module:id")
    settings = {**KEYWORDS, "seed": _SEED}
    length = parser.add_mutually_exclusive_group()
    for name in _LENGTHS:
        flags.add_setting(length, settings.pop(name))
    runs.add_writing_flags(parser, settings)
    add("--seeds", type=values.seeds, metavar="LIST", help="such as 0-4 or 1,5; a run each in DIR")
    add("--jobs", type=int, metavar="N", help="the seeds to run at once; default: 1")


def run(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in KEYWORDS}
    lot = resumed_settings(options.out, name=SEEDS_FILE) if options.resume else {}
    if options.seeds is not None or lot:
        if options.seed is not None or options.mpi:
            raise ValueError("a run for each of several --seeds takes neither --seed nor --mpi")
        seeds.train_seeds(options, given, lot)
        return
    if options.jobs is not None:
        raise ValueError("--jobs needs --seeds")

    group = runs.join_group(options)
    saved = resumed_settings(options.out, group or ALONE) if options.resume else {}
    given["seed"] = flags.chosen(_SEED, options, saved)
    reporting = {"resume": options.resume, "tensorboard": options.tensorboard, "progress": True}
    log = train(options.env, options.out, group=group, **reporting, **given).log
    # Where episodes are longer than a batch, most rows have no return to show.
    with_returns = [row for row in log if row["NumTrajs"]]
    runs.print_summary(options, with_returns or log, _SHOWN)
