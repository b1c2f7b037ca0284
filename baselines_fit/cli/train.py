"""Train a policy on a Gymnasium environment, with TRPO or vanilla policy gradient."""

import argparse
import inspect

from ..policy_gradient.policy import ALGORITHMS
from ..policy_gradient.train import DEFAULT_BASELINE, train
from . import runs

_SETTINGS = ("algo", "iterations", "steps", "baseline", "discount", "gae_lambda")
_SHOWN = ("TotalSteps", "AverageReturn", "ExplainedVariance", "vf_FitTime", "IterationTime")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, such as CartPole-v1 or module:id")
    add("--algo", choices=ALGORITHMS, help="default: trpo")
    add("--iterations", type=int, metavar="N", help="default: 100")
    add("--steps", type=int, metavar="N", help="per iteration, over all workers; default: 4000")
    add("--gae-lambda", type=float, metavar="X", help="default: 0.95")
    runs.add_writing_flags(parser, DEFAULT_BASELINE)


def run(options: argparse.Namespace) -> None:
    group = runs.join_group(options)
    defaults = inspect.signature(train).parameters
    settings = runs.resolved(options, {name: defaults[name].default for name in _SETTINGS})
    trained = train(
        options.env,
        options.out,
        **settings,
        group=group,
        resume=options.resume,
        tensorboard=options.tensorboard,
        progress=True,
    )
    runs.print_summary(options, trained.log, _SHOWN)
