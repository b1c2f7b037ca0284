"""The time of an Adam step through the open engine, against the fused loop's."""

import common

common.use_one_core()

from dataclasses import dataclass
from functools import partial

import numpy as np

from baselines_fit.data.batch import Batch
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.losses import Loss, NegativeLogLikelihood
from baselines_fit.networks.layers import mlp
from baselines_fit.networks.network import Network
from baselines_fit.optimizers.context import Context
from baselines_fit.optimizers.descent import Schedule, adam_entries, descend
from baselines_fit.parallel.group import ALONE

SIZES, ROWS, STEPS = (17, 128, 128, 1), 128, 256


@dataclass(frozen=True)
class SquaredError(Loss):
    def __call__(self, outputs: np.ndarray, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        errors = outputs - batch["targets"]
        return errors[:, 0] ** 2 / 2, errors


class OpenLikelihood(NegativeLogLikelihood):
    """The fused loops take no subclass, so this is the same loss in NumPy."""


def seconds_per_step(loss: Loss, std_kind: str, activation: str) -> float:
    rng = np.random.default_rng(0)
    network = Network(SIZES[0], 1, mlp(SIZES, activation), std_kind, learn_std=False)
    engine = build_engine("fused", network, "float32")
    inputs = rng.standard_normal((4096, SIZES[0]), np.float32)
    batch = Batch({"inputs": inputs, "targets": np.sin(inputs[:, :1])})
    rows = batch.select(rng.integers(len(batch), size=ROWS * STEPS))
    state = {"params": network.initial_params(rng, "f"), **adam_entries(network.trainable, "f")}
    context = Context(ALONE, rng, 1, np.array([len(rows)]))
    schedule = Schedule(STEPS, 1, 1e-3, 1e-3)
    return common.seconds(lambda: descend(engine, loss, state, rows, schedule, context)) / STEPS


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    rounds = parser.parse_args().rounds
    losses = {
        "Fused": (NegativeLogLikelihood(), "vector"),
        "Open, squared error": (SquaredError(), "none"),
        "Open, Gaussian likelihood": (OpenLikelihood(), "vector"),
    }
    table = []
    for activation in ("relu", "tanh"):
        ways = {name: partial(seconds_per_step, *each, activation) for name, each in losses.items()}
        times = common.race(ways, rounds)
        cells = [f"{1e6 * time:.0f} µs, {time / times['Fused']:.2f}×" for time in times.values()]
        table.append([activation, *cells])
    print(f"{common.cpu_name()}; layers {SIZES}, {ROWS} rows a step\n")
    common.print_table(["Units", *losses], table)


if __name__ == "__main__":
    main()
