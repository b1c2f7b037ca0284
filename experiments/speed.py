"""Times the public `fit` and `predict` beside PyTorch and JAX: float32, one core, one run."""

import common

common.use_one_core()

import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from common import seconds, training_flop

import baselines_fit as bf

Layer = tuple[int, int, int, int]  # A convolution's filters, size, stride and pad.
TWO_SMALL = [(16, 3, 2, 1), (16, 3, 2, 1)]
MINATAR = [(16, 3, 1, 0)]
ATARI = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]


class Result(NamedTuple):
    work: str
    times: dict[str, float]  # Ours first.
    flop: float


def race(contestants: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The matrix rate takes turns too, since it drifts as much as any other."""
    return common.race({**contestants, "flop": common.seconds_per_flop}, rounds)


def data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    xs = rng.standard_normal((rows, 17), np.float32)
    return xs, np.sin(xs[:, :1]) + xs[:, 1:2] * xs[:, 2:3] + 0.1 * rng.standard_normal(
        (rows, 1), np.float32
    )


def regressor(hidden: tuple[int, ...], activation: str, threads: int = 1, **more: Any) -> Any:
    return bf.GaussianMLPRegressor(
        17, 1, None, hidden, activation, use_trust_region=False, seed=0, threads=threads, **more
    )


def per_evaluation(rows: int, *network: Any) -> Callable[[], float]:
    """A whole fit, SciPy and normalisation included, divided by its evaluations."""
    xs, ys = data(rows)

    def run() -> float:
        report = regressor(*network).fit(xs, ys, log=False)
        return report.seconds / report.evaluations

    return run


def lbfgs(hidden: tuple[int, ...], activation: str) -> Result:
    import peers

    sizes, evaluate = (17, *hidden, 1), peers.jax_likelihood_gradient(activation)
    params = (
        peers.jax_params(sizes, regressor(hidden, activation).get_param_values()),
        np.zeros(1, "f"),
    )
    arguments = peers.jax.device_put((params, *data(50_000)))

    def jax() -> float:
        return (
            seconds(lambda: [peers.jax.block_until_ready(evaluate(*arguments)) for _ in range(10)])
            / 10
        )

    times = race({"ours": per_evaluation(50_000, hidden, activation), "JAX": jax}, 11)
    work = f"L-BFGS evaluation, 50,000 × 17, {hidden[0]}×{hidden[1]} {activation}"
    return Result(work, times, 50_000 * training_flop(sizes))


def adam(hidden: tuple[int, ...], activation: str, minibatch: int) -> Result:
    import peers

    xs, ys = data(8192)
    sizes = (17, *hidden, 1)
    optimizer = bf.AdamOptimizer(3e-4, 10, minibatch)
    model = regressor(hidden, activation, optimizer=optimizer, learn_std=False)
    network = peers.torch_mlp(sizes, activation)
    torch_adam = peers.torch_adam(network, 3e-4)
    jax_epochs = peers.jax_epochs(activation, 3e-4, 10, minibatch)
    arguments = peers.jax.device_put((peers.jax_params(sizes, model.get_param_values()), xs, ys))
    runs = {
        "ours": partial(model.fit, xs, ys, log=False),
        "PyTorch": partial(peers.torch_epochs, network, torch_adam, xs, ys, 10, minibatch),
        "JAX": partial(jax_epochs, *arguments, 0),
    }
    times = race({name: partial(seconds, run) for name, run in runs.items()}, 15)
    work = f"Adam, 8,192 × 17, {hidden[0]}×{hidden[1]} {activation}, 10 epochs of {minibatch} rows"
    return Result(work, times, 81_920 * training_flop(sizes))


def convolution(shape: tuple[int, ...], layers: list[Layer], hidden: int, rows: int) -> Result:
    """Four epochs of 64 images. We read uint8, and the peers get floats that are normalised."""
    import conv_peers

    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(rows, *shape), dtype=np.uint8)
    ys = rng.standard_normal((rows, 1), np.float32)
    model = bf.GaussianConvRegressor(
        None,
        shape,
        1,
        (hidden,),
        *zip(*layers, strict=True),
        optimizer=bf.AdamOptimizer(3e-4, 4, 64),
        use_trust_region=False,
        learn_std=False,
        seed=0,
        threads=1,
    )
    task = conv_peers.Task((images.astype(np.float32) - 127.5) / 74, ys, layers, hidden, epochs=4)
    runs = {"ours": partial(model.fit, images, ys, log=False), **task.contestants()}
    times = race({name: partial(seconds, run) for name, run in runs.items()}, 5)
    fastest = {
        peer: min(time for name, time in times.items() if name.startswith(peer))
        for peer in ("ours", "PyTorch", "JAX", "flop")
    }
    work = f"Convolution, {rows:,} images of {'×'.join(map(str, shape))}"
    return Result(work, fastest, 4 * rows * task.training_flop())


def one_row() -> Result:
    import peers

    model, network, row = (
        regressor((64, 64), "tanh"),
        peers.torch_mlp((17, 64, 64, 1), "tanh"),
        data(1)[0],
    )
    tensor, calls = peers.torch.from_numpy(row), range(2000)

    def pytorch() -> float:
        with peers.torch.no_grad():
            return seconds(lambda: [network(tensor) for _ in calls]) / len(calls)

    def ours() -> float:
        return seconds(lambda: [model.predict(row) for _ in calls]) / len(calls)

    return Result(
        "`predict` on one row, 64×64 tanh", race({"ours": ours, "PyTorch": pytorch}, 9), 2 * 65 * 81
    )


def advantages() -> Result:
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer
    from torch import from_numpy

    rng, buffer = (
        np.random.default_rng(0),
        RolloutBuffer(2048, Discrete(2), Discrete(2), "cpu", 0.95, 0.99, 64),
    )
    rewards, values = rng.standard_normal((2, 2049, 64), np.float32)
    ends = rng.random((2048, 64)) < 0.01
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = (
        rewards[:-1],
        values[:-1],
        ends[:-1],
    )
    arguments = (rewards[:-1], values[:-1], values[1:], ends, np.zeros_like(ends), 0.99, 0.95)
    theirs = partial(buffer.compute_returns_and_advantage, from_numpy(values[-1]), ends[-1])
    times = race(
        {"ours": lambda: seconds(lambda: bf.gae(*arguments)), "SB3": lambda: seconds(theirs)}, 9
    )
    np.testing.assert_allclose(bf.gae(*arguments), buffer.advantages, atol=1e-4)
    return Result("`gae` on 2,048 × 64 steps", times, 0)


def _alone(core: int, barrier: Any, results: Any, rounds: int) -> None:
    os.sched_setaffinity(0, [core])
    run = per_evaluation(400_000, (32, 32), "relu")
    for _ in range(rounds):
        barrier.wait()
        results.put(run())


def beside_unrelated_runs(together: Callable[[], float], rounds: int = 5) -> dict[str, float]:
    """The time per evaluation on one core, in two unrelated runs at once, and working together."""
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(3), context.Queue()
    for core in common.ALL_CORES[:2]:
        context.Process(
            target=_alone, args=(core, barrier, results, rounds + 1), daemon=True
        ).start()

    def unrelated() -> float:
        barrier.wait()
        return 1 / (1 / results.get() + 1 / results.get())

    one = per_evaluation(400_000, (32, 32), "relu")
    return race({"unrelated": unrelated, "one": one, "together": together}, rounds)


def scaling(rate: float) -> None:
    flop = training_flop((17, 32, 32, 1))
    times = race({str(n): per_evaluation(n, (32, 32), "relu") for n in (50_000, 500_000)}, 5)
    print(
        f"Ten times the rows: {times['500000'] / times['50000']:.1f} times the time per evaluation "
        f"({500_000 * flop / times['500000'] / rate:.0%} of the matrix rate)"
    )
    if len(common.ALL_CORES) < 2:
        return
    os.sched_setaffinity(0, common.ALL_CORES[:2])
    times = beside_unrelated_runs(per_evaluation(400_000, (32, 32), "relu", 2))
    share = 400_000 * flop / times["together"] / rate / 2
    print(f"Two threads on 400,000 rows: {speed_up(times)} ({share:.0%} of the matrix rate)")


def speed_up(times: dict[str, float]) -> str:
    ours, ideal = (times["one"] / times[name] for name in ("together", "unrelated"))
    return f"{ours:.2f}×, which is {ours / ideal:.0%} of the {ideal:.2f}× of two unrelated runs"


def main() -> None:
    works = {
        "lbfgs-32": partial(lbfgs, (32, 32), "relu"),
        "lbfgs-64": partial(lbfgs, (64, 64), "tanh"),
        "adam-64": partial(adam, (64, 64), "tanh", 64),
        "adam-256": partial(adam, (256, 256), "relu", 256),
        "conv-24": partial(convolution, (24, 24, 1), TWO_SMALL, 32, 2048),
        "conv-10": partial(convolution, (10, 10, 4), MINATAR, 128, 2048),
        "atari": partial(convolution, (84, 84, 4), ATARI, 512, 256),
        "one-row": one_row,
    }
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=works, help="time just these")
    options = parser.parse_args()
    rate = common.matmul_rate()
    print(f"{common.cpu_name()}; one core multiplies matrices at {rate / 1e9:.0f} GFLOP/s\n")
    results = [works[name]() for name in options.only or works]
    rows, ratios = [], {}
    for work, times, flop in results:
        ours, per_flop = times.pop("ours"), times.pop("flop")
        ratios |= {f"{work}: {peer}": time / ours for peer, time in times.items()}
        peers = (f"{times[p] / ours:.2f}×" if p in times else "" for p in ("PyTorch", "JAX"))
        rows.append((work, f"{ours * 1e3:.4g} ms", *peers, f"{flop * per_flop / ours:.0%}"))
    common.print_table(
        ("Work", "Time", "Against PyTorch", "Against JAX", "Of the matrix rate"), rows
    )
    if options.only:
        return
    work, times, _ = advantages()
    print(
        f"{work}: {times['ours'] * 1e3:.2f} ms, "
        f"{times['SB3'] / times['ours']:.0f}× Stable-Baselines3"
    )
    scaling(rate)
    common.save_figure(common.bar_chart(ratios, "times as fast as the peer"), options.out, "speed")


if __name__ == "__main__":
    main()
