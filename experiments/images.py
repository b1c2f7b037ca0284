"""Values from 24×24 images: the conv baseline beside the linear one and PyTorch.

An image holds two bright dots, and its value is the distance between them.
"""

import common

common.use_one_core()

from collections.abc import Callable

import numpy as np
import peers
from torch import nn

import baselines_fit as bf

SIDE, ROWS, FITS, EPOCHS, RATE, MINIBATCH = 24, 2000, 20, 3, 3e-3, 64


def batch(seed: int) -> dict[str, np.ndarray]:
    centres = np.random.default_rng(seed).uniform(2, SIDE - 3, (2, 2, ROWS, 1, 1))
    y, x = np.indices((SIDE, SIDE))
    dots = np.exp(-((y - centres[:, 0]) ** 2 + (x - centres[:, 1]) ** 2) / 4).max(axis=0)
    distances = np.linalg.norm(centres[0] - centres[1], axis=0).ravel()
    return {
        "observations": (255 * dots[..., None]).astype(np.uint8),
        "returns": distances,
        "steps": np.zeros(ROWS),
    }


class Torch:
    def __init__(self) -> None:
        peers.torch.manual_seed(0)
        first, second = (nn.Conv2d(channels, 16, 3, stride=2, padding=1) for channels in (1, 16))
        dense = peers.torch_mlp((16 * (SIDE // 4) ** 2, 32, 1), "relu")
        self.network = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), dense)
        self.adam = peers.torch_adam(self.network, RATE)

    def inputs(self, path: dict[str, np.ndarray]) -> np.ndarray:
        return (path["observations"].transpose(0, 3, 1, 2).astype("f") - self.x_mean) / self.x_std

    def fit(self, paths: list[dict[str, np.ndarray]]) -> None:
        images, ys = paths[0]["observations"], paths[0]["returns"].astype("f")[:, None]
        self.x_mean, self.x_std, self.y_mean, self.y_std = map(
            float, (images.mean(), images.std(), ys.mean(), ys.std())
        )
        peers.torch_epochs(
            self.network,
            self.adam,
            self.inputs(paths[0]),
            (ys - self.y_mean) / self.y_std,
            EPOCHS,
            MINIBATCH,
        )

    def predict(self, path: dict[str, np.ndarray]) -> np.ndarray:
        return peers.torch_predict(self.network, self.inputs(path))[:, 0] * self.y_std + self.y_mean


def main() -> None:
    common.parser(__doc__).parse_args()
    shape, test, rows = (SIDE, SIDE, 1), batch(10_000), []
    adam = {
        "optimizer": bf.AdamOptimizer(RATE, EPOCHS, MINIBATCH),
        "use_trust_region": False,
        "learn_std": False,
    }
    contestants: dict[str, tuple[Callable[[], object], int]] = {
        "Linear": (lambda: bf.LinearFeatureBaseline(shape), 1),
        "Conv, its default optimiser": (lambda: bf.GaussianConvBaseline(shape, seed=0), 2 * FITS),
        "Conv, Adam": (lambda: bf.GaussianConvBaseline(shape, 1, adam, seed=0), FITS),
        "PyTorch, Adam": (Torch, FITS),
    }
    for name, (make, fits) in contestants.items():
        baseline, times, scores = make(), [], []
        for paths in ([batch(seed)] for seed in range(fits)):
            times.append(common.seconds(lambda: baseline.fit(paths)))  # noqa: B023
            scores.append(
                1 - np.mean((baseline.predict(test) - test["returns"]) ** 2) / test["returns"].var()
            )
        reached = next((fit for fit, score in enumerate(scores, start=1) if score >= 0.9), "never")
        rows.append((name, fits, f"{scores[-1]:.3f}", reached, f"{np.median(times):.2f} s"))
    print(f"{common.cpu_name()}; each fit has {ROWS:,} new images\n")
    common.print_table(
        ("Baseline", "Fits", "R² on unseen images", "Fits to 0.9", "Time per fit"), rows
    )


if __name__ == "__main__":
    main()
