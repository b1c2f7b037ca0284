"""Write a trained policy as ONNX."""

import argparse
from pathlib import Path

from .. import checks
from ..trainer.export import export
from ..trainer.loading import load_policy
from . import flags, outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_policy(parser)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="such as policy.onnx")
    flags.add_limit(parser)


def run(options: argparse.Namespace) -> None:
    if options.output.suffix.lower() != ".onnx":  # A slip must not overwrite the run's own files.
        raise ValueError(f"the output's name must end in .onnx, got {options.output}")
    outputs.require_replaceable(options.output, outputs.ONNX)
    export(load_policy(options.run, options.max_bytes, options.best), options.output)
    print(f"The policy is in {checks.printable(options.output)}")
