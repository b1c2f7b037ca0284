"""Scores baselines on every .npz of rollouts in a folder, beside the peers.

Each is fitted on one iteration and predicts the next. The score is the median over iterations of
R² against the discounted returns.
"""

import common

common.use_one_core()

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from sklearn.neural_network import MLPRegressor

import baselines_fit as bf

Paths = list[dict[str, Any]]


class Standardised:
    """A peer gets standardised targets, and standardised inputs clipped to ±10."""

    def __init__(self, step: bool) -> None:
        self.step, self.fitted = step, False

    def inputs(self, path: dict[str, Any]) -> np.ndarray:
        observations = path["observations"].reshape(len(path["steps"]), -1).astype("f")
        return (
            np.hstack([observations, path["steps"][:, None]], dtype="f")
            if self.step
            else observations
        )

    def scaled(self, xs: np.ndarray) -> np.ndarray:
        return np.clip((xs - self.x_mean) / self.x_std, -10, 10)

    def fit(self, paths: Paths) -> None:
        xs = np.concatenate([self.inputs(path) for path in paths])
        ys = np.concatenate([path["returns"] for path in paths])
        self.x_mean, self.x_std = xs.mean(0, float).astype("f"), xs.std(0, float).astype("f") + 1e-8
        self.y_mean, self.y_std, self.fitted = ys.mean(), ys.std() + 1e-8, True
        self.train(self.scaled(xs), ((ys - self.y_mean) / self.y_std).astype("f"))

    def predict(self, path: dict[str, Any]) -> np.ndarray:
        if not self.fitted:
            return np.zeros(len(path["steps"]))
        return self.forward(self.scaled(self.inputs(path))) * self.y_std + self.y_mean


class PpoCritic(Standardised):
    """PyTorch, 64×64 tanh, Adam at 3e-4, 10 epochs of 64 rows."""

    def __init__(self, width: int, seed: int, step: bool) -> None:
        super().__init__(step)
        peers.torch.manual_seed(seed)
        self.network = peers.torch_mlp((width + step, 64, 64, 1), "tanh")
        self.adam = peers.torch_adam(self.network, 3e-4)

    def train(self, x: np.ndarray, y: np.ndarray) -> None:
        peers.torch_epochs(self.network, self.adam, x, y[:, None], 10, 64)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return peers.torch_predict(self.network, x)[:, 0]


class ScikitLearn(Standardised):
    """MLPRegressor, 64×64, 10 epochs of partial_fit."""

    def __init__(self, width: int, seed: int) -> None:
        super().__init__(step=True)
        self.model = MLPRegressor(
            hidden_layer_sizes=(64, 64), random_state=np.random.RandomState(seed)
        )
        self.forward = self.model.predict

    def train(self, x: np.ndarray, y: np.ndarray) -> None:
        for _ in range(10):
            self.model.partial_fit(x, y)


CONTESTANTS: dict[str, Callable[..., Any]] = {
    "ValueBaseline": bf.ValueBaseline,
    "rllab-style MLP": bf.GaussianMLPBaseline,
    "Linear": bf.LinearFeatureBaseline,
    "PPO critic": partial(PpoCritic, step=False),
    "PPO critic + step": partial(PpoCritic, step=True),
    "scikit-learn + step": ScikitLearn,
}


def score(baseline: Any, iterations: list[Paths]) -> tuple[float, float]:
    """The score, and the median seconds of a fit."""
    scores, times = [], []
    for number, paths in enumerate(iterations):
        returns = np.concatenate([path["returns"] for path in paths])
        if number and returns.var() > 0:
            predicted = np.concatenate([baseline.predict(path) for path in paths])
            scores.append(1 - np.mean(np.square(returns - predicted)) / returns.var())
        times.append(common.seconds(partial(baseline.fit, paths)))
    return float(np.median(scores)), float(np.median(times))


def task(file: Path, seeds: int, names: list[str]) -> np.ndarray:
    iterations = [paths for paths in bf.read_rollouts(file) if paths]
    for path in (path for paths in iterations for path in paths):
        bf.add_returns([path])
        path.setdefault("steps", np.arange(len(path["rewards"])))
        path["observations"] = path["observations"].reshape(len(path["steps"]), -1)
    width = iterations[0][0]["observations"].shape[1]
    runs = [
        [score(CONTESTANTS[n](width, seed=seed), iterations) for n in names]
        for seed in range(seeds)
    ]
    return np.mean(runs, axis=0)


def plot(scores: dict[str, np.ndarray], names: list[str]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(names)
    for i, (name, column) in enumerate(
        zip(names, np.transpose(list(scores.values())), strict=True)
    ):
        axes.bar(
            np.arange(len(scores)) + (i - (len(names) - 1) / 2) * width, column, width, label=name
        )
    axes.set(
        xticks=range(len(scores)),
        xticklabels=scores,
        ylim=(-0.1, 1),
        ylabel="R² on the next iteration",
    )
    figure.legend(loc="outside right upper")
    return figure


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    options = parser.parse_args()
    if not (files := sorted(options.folder.glob("*.npz"))):
        parser.error(f"{options.folder} holds no .npz files")
    warnings.filterwarnings("ignore", module="sklearn")
    results = {file.stem: task(file, options.seeds, options.only) for file in files}
    results["mean"] = np.mean(list(results.values()), axis=0)
    print(f"{common.cpu_name()}; means of {options.seeds} seeds\n")
    for column, (title, form) in enumerate([("R²", "{:.3f}"), ("Seconds per fit", "{:.3f}")]):
        rows = [(name, *map(form.format, result[:, column])) for name, result in results.items()]
        common.print_table((title, *options.only), rows)
    figure = plot({name: result[:, 0] for name, result in results.items()}, options.only)
    common.save_figure(figure, options.out, "accuracy")


if __name__ == "__main__":
    main()
