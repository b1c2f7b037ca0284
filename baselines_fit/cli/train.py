"""Train a policy on a Gymnasium environment, by default with PPO."""

import argparse
from dataclasses import replace

from ..parallel.group import ALONE
from ..runs.resuming import SEEDS_FILE, resumed_settings
from ..trainer.settings import KEYWORDS
from ..trainer.train import train
from . import flags, runs, seeds, values

_SEED = replace(KEYWORDS["seed"], default=0)  # `train` itself would draw one.
_SHOWN = (
    "TotalSteps",
    "AverageReturn",
    "EvalReturn",
    "SuccessRate",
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
    for name in seeds.LENGTHS:
        flags.add_setting(length, settings.pop(name))
    runs.add_writing_flags(parser, settings)
    add(
        "--checkpoint-every",
        type=int,
        metavar="N",
        help="the iterations between checkpoints; default: as many as take 1%% of the time",
    )
    add("--seeds", type=values.seeds, metavar="LIST", help="such as 0-4 or 1,5; a run each in DIR")
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="values of a setting, with a run for each combination and seed; may be repeated",
    )
    add("--jobs", type=int, metavar="N", help="the runs to make at once; default: 1")


def run(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in KEYWORDS}
    lot = resumed_settings(options.out, name=SEEDS_FILE) if options.resume else {}
    flags.find_named_modules(options)
    if options.sweep and options.seeds is None and options.seed is not None:
        options.seeds, options.seed, given["seed"] = [options.seed], None, None
    if options.seeds is not None or options.sweep or lot:
        if options.seed is not None or options.mpi:
            raise ValueError("several runs, as of --seeds, take neither --seed nor --mpi")
        seeds.train_seeds(options, given, lot)
        return
    if options.jobs is not None:
        raise ValueError("--jobs needs --seeds or --sweep")

    group = runs.join_group(options)
    saved = resumed_settings(options.out, group or ALONE) if options.resume else {}
    given["seed"] = flags.chosen(_SEED, options, saved)
    writing = seeds.writing_arguments(options)
    log = train(options.env, options.out, group=group, progress=True, **writing, **given).log
    runs.require_a_fit(log)
    # Where episodes are longer than a batch, most rows have no return to show.
    with_returns = [row for row in log if row["NumTrajs"]]
    evaluated = [row for row in log if "EvalReturn" in row]
    runs.print_summary(options, evaluated or with_returns or log, _SHOWN)
