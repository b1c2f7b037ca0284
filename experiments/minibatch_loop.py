"""How the way that minibatches are fed changes the time of 10,000 Adam steps, on one core."""

import common

common.use_one_core()

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import peers
from common import seconds

import baselines_fit as bf
from baselines_fit.data.batch import Batch
from baselines_fit.engines.adam import ADAM_BETAS, AdamState, Minibatches
from baselines_fit.engines.losses import NegativeLogLikelihood
from baselines_fit.fitting.model import core_of
from baselines_fit.parallel.group import ALONE

ROWS, BATCH, EPOCHS, RATE = 1_024_000, 512, 5, 1e-2
STEPS = EPOCHS * ROWS // BATCH
SIZES = (64, 32, 32, 32, 32, 32, 4)
FLOP = STEPS * BATCH * common.training_flop(SIZES)


class Outcome(NamedTuple):
    seconds: float
    loss: float


class Task:
    """All ways start from the same weights, and minimise the squared error of standardised rows.

    Our fit standardises within its time; the peers are handed the rows ready.
    """

    def __init__(self) -> None:
        self.xs = 1 - np.random.default_rng(0).random((ROWS, SIZES[0]), np.float32)
        functions = (np.positive, np.log, np.exp, np.sin)
        self.ys = np.stack([function(self.xs).sum(axis=1) for function in functions], axis=1)
        self.x, self.y = (
            ((a - a.mean(0, float)) / a.std(0, float)).astype("f") for a in (self.xs, self.ys)
        )
        self.jax_rows = peers.jax.device_put((self.x, self.y))
        self.jax_train = peers.jax_epochs("relu", RATE, EPOCHS, BATCH)

    def model(self, seed: int, **feeding: Any) -> Any:
        adam = bf.AdamOptimizer(RATE, EPOCHS, BATCH, **feeding)
        return bf.GaussianMLPRegressor(
            SIZES[0], SIZES[-1], None, SIZES[1:-1], "relu", adam, False, learn_std=False, seed=seed
        )

    def loss(self, standardised: Any) -> float:
        return float(np.square(np.asarray(standardised) - self.y).mean(dtype=float))

    def compiled(self, seed: int, **feeding: Any) -> Outcome:
        model = self.model(seed, **feeding)
        time = seconds(lambda: model.fit(self.xs, self.ys, log=False))
        _, _, y_mean, y_std = model.normalization
        return Outcome(time, self.loss((model.predict(self.xs) - y_mean) / y_std))

    def call_per_minibatch(self, seed: int, up_front: bool) -> Outcome:
        """The same kernel, called from Python for each step with rows that NumPy gathers."""
        model, rng = self.model(seed), np.random.default_rng(seed)
        zeros = np.zeros_like(model.get_param_values(trainable=True))
        start = AdamState(model.get_param_values(), zeros, zeros)
        engine, edges = core_of(model).learner.engine, np.array([0, BATCH])

        def pieces() -> Iterator[Minibatches]:
            drawn = rng.integers(ROWS, size=(STEPS, BATCH)) if up_front else None
            for step in range(STEPS):
                index = rng.integers(ROWS, size=BATCH) if drawn is None else drawn[step]
                first, second = (1 - beta ** (step + 1) for beta in ADAM_BETAS)
                schedule = np.array([[BATCH, RATE * second**0.5 / first, 1e-8 * second**0.5]])
                rows = Batch({"inputs": self.x.take(index, 0), "targets": self.y.take(index, 0)})
                yield Minibatches(rows, edges, schedule)

        def loop() -> None:
            state = engine.descend(start, pieces(), NegativeLogLikelihood(), np.inf, ALONE, 1)
            model.set_param_values(state.params)

        time = seconds(loop)
        return Outcome(time, self.loss(model.predict(self.x)))

    def pytorch(self, seed: int) -> Outcome:
        peers.torch.manual_seed(seed)
        network = peers.torch_mlp(SIZES, "relu")
        peers.copy_into_torch(network, self.model(seed).get_param_values())
        adam = peers.torch_adam(network, RATE)
        time = seconds(lambda: peers.torch_epochs(network, adam, self.x, self.y, EPOCHS, BATCH))
        return Outcome(time, self.loss(peers.torch_predict(network, self.x)))

    def jax(self, seed: int) -> Outcome:
        layers, trained = peers.jax_params(SIZES, self.model(seed).get_param_values()), []
        time = seconds(lambda: trained.extend(self.jax_train(layers, *self.jax_rows, seed)))
        return Outcome(time, self.loss(peers.jax_forward(trained, self.jax_rows[0], "relu")))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    options, task = parser.parse_args(), Task()
    ways: dict[str, Callable[[int], Outcome]] = {
        "Compiled loop, shuffled": task.compiled,
        "Compiled loop, with replacement": partial(task.compiled, sampling="replacement"),
        "One call per minibatch, indices drawn each time": partial(
            task.call_per_minibatch, up_front=False
        ),
        "One call per minibatch, indices drawn up front": partial(
            task.call_per_minibatch, up_front=True
        ),
        **{
            f"Shuffle buffer of {10**k:,} rows": partial(task.compiled, shuffle_buffer=10**k)
            for k in range(3, 7)
        },
        "PyTorch, fused Adam": task.pytorch,
        "JAX, one jitted scan": task.jax,
    }
    task.compiled(0), task.jax(0)  # Compilation is left out.
    seeds, rate = range(options.seeds), common.matmul_rate()
    outcomes = np.array([[way(seed) for way in ways.values()] for seed in seeds])
    before = np.mean([task.loss(task.model(seed).predict(task.x)) for seed in seeds])
    times = dict(zip(ways, np.median(outcomes[..., 0], axis=0), strict=True))
    rows = [
        (
            name,
            f"{time:.2f} s",
            f"{FLOP / time / rate:.0%}",
            f"{before:.3f}",
            f"{losses.mean():.4f} ± {losses.std(ddof=1) / len(losses) ** 0.5:.4f}",
        )
        for (name, time), losses in zip(times.items(), outcomes[..., 1].T, strict=True)
    ]
    print(f"{common.cpu_name()}; {options.seeds} seeds, ± the standard error\n")
    common.print_table(("Feeding", "Time", "Of the matrix rate", "Loss before", "Loss after"), rows)
    common.save_figure(common.bar_chart(times, "seconds"), options.out, "minibatch_loop")


if __name__ == "__main__":
    main()
