"""Train a policy on a Gymnasium environment, with PPO, TRPO or the vanilla policy gradient."""

import argparse
from typing import Any

from .. import checks
from ..policy_gradient.algorithms import ALGORITHMS
from ..policy_gradient.settings import DEFAULT_ITERATIONS, DEFAULTS
from ..policy_gradient.train import train
from . import runs, seeds, values

# `train` itself takes these from the resumed run or from the algorithm, if they are not given.
_PASSED_ON = (
    "algo",
    "baseline",
    "iterations",
    "total_steps",
    "steps",
    "envs",
    "gae_lambda",
    "hidden_sizes",
    "learning_rate",
    "step_size",
    "entropy",
    "init_std",
)
_SHOWN = ("TotalSteps", "AverageReturn", "ExplainedVariance", "vf_FitTime", "IterationTime")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, such as CartPole-v1 or module:id")
    values.add_pairs(parser, "--env-arg", "an argument of the environment")
    add("--algo", choices=ALGORITHMS, help=f"default: {DEFAULTS['algo']}")
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--iterations", type=int, metavar="N", help=f"default: {DEFAULT_ITERATIONS}"
    )
    length.add_argument("--total-steps", type=values.count, metavar="N", help="such as 1e6")

    def add_setting(name: str, meaning: str, **details: Any) -> None:
        add("--" + name.replace("_", "-"), help=f"{meaning}; default: {_defaults(name)}", **details)

    add_setting("steps", "per iteration, over all workers", type=int, metavar="N")
    add_setting("envs", "each worker's environments", type=int, metavar="N")
    add_setting("gae_lambda", "the advantages' lambda", type=float, metavar="X")
    add_setting(
        "hidden_sizes", "the policy's layers", type=values.widths, nargs="*", metavar="WIDTH"
    )
    add_setting("learning_rate", "Adam's rate", type=float, metavar="X")
    add_setting("step_size", "the most KL of a step", type=float, metavar="X")
    add_setting("entropy", "the weight of the entropy bonus", type=float, metavar="X")
    add_setting("init_std", "a Gaussian policy's first std", type=float, metavar="X")
    values.add_pairs(parser, "--tag", "a setting that is only recorded")
    add(
        "--seeds",
        type=values.seeds,
        metavar="LIST",
        help="such as 0-4 or 1,5; a run for each in DIR",
    )
    add("--jobs", type=int, metavar="N", help="the seeds to run at once; default: 1")
    runs.add_writing_flags(parser, DEFAULTS["baseline"])


def _defaults(name: str) -> str:
    """Say what a setting is by default, in each algorithm that has it."""
    algorithms_by_value: dict[Any, list[str]] = {}
    for algo, kind in ALGORITHMS.items():
        if name in kind.defaults:
            algorithms_by_value.setdefault(kind.defaults[name], []).append(algo)
    parts = [f"{value} in {', '.join(algos)}" for value, algos in algorithms_by_value.items()]
    return "; ".join(parts)


def run(options: argparse.Namespace) -> None:
    lot = seeds.saved_lot(options.out) if options.resume else {}
    if options.seeds is None and not lot:
        if options.jobs is not None:
            raise ValueError("--jobs needs --seeds")
        _train_one(options)
        return
    if options.seed is not None or options.mpi:
        raise ValueError("a run for each of several --seeds takes neither --seed nor --mpi")
    jobs = checks.optional_integer("--jobs", options.jobs) or 1
    seeds.train_seeds(options.out, _arguments(options, lot), options.seeds, jobs, lot)


def _train_one(options: argparse.Namespace) -> None:
    group = runs.join_group(options)
    log = train(**_arguments(options), out=options.out, group=group, progress=True).log
    # Where episodes are longer than a batch, most rows have no return to show.
    with_returns = [row for row in log if row["NumTrajs"]]
    runs.print_summary(options, with_returns or log, _SHOWN)


def _arguments(options: argparse.Namespace, saved: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the arguments of `train` that the flags give. ``saved`` is as for `runs.resolved`."""
    settings = runs.resolved(options, {"discount": DEFAULTS["discount"]}, saved)
    given = {name: getattr(options, name) for name in _PASSED_ON}
    if given["hidden_sizes"] is not None:
        given["hidden_sizes"] = [width for part in given["hidden_sizes"] for width in part]
    return {
        "env": options.env,
        **given,
        **settings,
        "env_kwargs": values.as_dict("--env-arg", options.env_arg),
        "tags": values.as_dict("--tag", options.tag),
        "resume": options.resume,
        "tensorboard": options.tensorboard,
    }
