"""A convolutional network in PyTorch and in JAX, each in the two ways that may be the fastest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import peers
import torch

RATE = 3e-4
MINIBATCH = 64


@dataclass
class Task:
    """The images have their channels last. A layer is its filters, size, stride and pad."""

    images: np.ndarray
    ys: np.ndarray
    layers: list[tuple[int, int, int, int]]
    hidden: int
    epochs: int

    def contestants(self) -> dict[str, Callable[[], Any]]:
        return {
            "PyTorch, channels first": self._torch(torch.contiguous_format),
            "PyTorch, channels last": self._torch(torch.channels_last),
            "JAX, a jitted step": self._jax(scanned=False),
            "JAX, one scan": self._jax(scanned=True),
        }

    def training_flop(self) -> int:
        """Count one image's products, forwards and backwards. The pixels need no derivative."""
        maps = self._maps()
        weights = [
            side * side * filters * size * size * channels
            for (_, channels), (side, filters), (_, size, _, _) in zip(
                maps, maps[1:], self.layers, strict=False
            )
        ]
        return 6 * (sum(weights) + (self._features() + 1) * self.hidden) - 2 * weights[0]

    def _maps(self) -> list[tuple[int, int]]:
        """Return the side and the channels of the image, and of each convolution's result."""
        maps = [self.images.shape[2:]]
        for filters, size, stride, pad in self.layers:
            maps.append(((maps[-1][0] + 2 * pad - size) // stride + 1, filters))
        return maps

    def _features(self) -> int:
        side, channels = self._maps()[-1]
        return side * side * channels

    def _torch(self, memory_format: torch.memory_format) -> Callable[[], Any]:
        parts: list[torch.nn.Module] = []
        for (_, channels), layer in zip(self._maps(), self.layers, strict=False):
            parts += [torch.nn.Conv2d(channels, *layer), torch.nn.ReLU(True)]
        dense = peers.torch_mlp((self._features(), self.hidden, 1), "relu")
        network = torch.nn.Sequential(*parts, torch.nn.Flatten(), dense)
        network = network.to(memory_format=memory_format)
        xs = torch.from_numpy(self.images).permute(0, 3, 1, 2)
        xs = xs.contiguous(memory_format=memory_format).numpy()
        adam = peers.torch_adam(network, RATE)
        return partial(peers.torch_epochs, network, adam, xs, self.ys, self.epochs, MINIBATCH)

    def _jax(self, scanned: bool) -> Callable[[], Any]:
        rng = np.random.default_rng(0)
        shapes = [
            (size, size, channels, filters)
            for (_, channels), (filters, size, _, _) in zip(self._maps(), self.layers, strict=False)
        ]
        shapes += [(self._features(), self.hidden), (self.hidden, 1)]
        params = [
            (0.02 * rng.standard_normal(shape, np.float32), np.zeros(shape[-1], np.float32))
            for shape in shapes
        ]
        adam = optax.adam(RATE)

        def loss(params: Any, x: Any, y: Any) -> Any:
            for (weights, bias), (_, _, stride, pad) in zip(params, self.layers, strict=False):
                axes = ("NHWC", "HWIO", "NHWC")
                x = jax.lax.conv_general_dilated(
                    x, weights, (stride,) * 2, [(pad, pad)] * 2, dimension_numbers=axes
                )
                x = jax.nn.relu(x + bias)
            outputs = peers.jax_forward(params[-2:], x.reshape(len(x), -1), "relu")
            return ((outputs - y) ** 2).mean()

        @jax.jit
        def step(x: Any, y: Any, carry: Any, index: Any) -> Any:
            updates, state = adam.update(jax.grad(loss)(carry[0], x[index], y[index]), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        @jax.jit
        def scan(x: Any, y: Any, carry: Any, minibatches: Any) -> Any:
            return jax.lax.scan(partial(step, x, y), carry, minibatches)[0]

        x, y, start = jax.device_put((self.images, self.ys, (params, adam.init(params))))

        def train() -> Any:
            orders = [rng.permutation(len(x)) for _ in range(self.epochs)]
            minibatches = np.int32(orders).reshape(-1, MINIBATCH)
            if scanned:
                return jax.block_until_ready(scan(x, y, start, minibatches))
            carry = start
            for index in minibatches:
                carry, _ = step(x, y, carry, index)
            return jax.block_until_ready(carry)

        return train
