"""The same networks in PyTorch and JAX, written as their users would for speed."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax.flatten_util import ravel_pytree

torch.set_num_threads(1)


def torch_mlp(sizes: Sequence[int], activation: str) -> torch.nn.Sequential:
    layers: list[torch.nn.Module] = []
    for m, n in pairwise(sizes):
        layers += [
            torch.nn.Linear(m, n),
            torch.nn.Tanh() if activation == "tanh" else torch.nn.ReLU(True),
        ]
    return torch.nn.Sequential(*layers[:-1])


def torch_adam(network: torch.nn.Module, rate: float) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), rate, fused=True)


def torch_epochs(
    network: torch.nn.Module,
    adam: torch.optim.Adam,
    xs: np.ndarray,
    ys: np.ndarray,
    epochs: int,
    rows: int,
) -> None:
    x, y = torch.from_numpy(xs), torch.from_numpy(ys)
    for _ in range(epochs):
        order = torch.randperm(len(x))
        for x_part, y_part in zip(x[order].split(rows), y[order].split(rows), strict=True):
            adam.zero_grad()
            torch.nn.functional.mse_loss(network(x_part), y_part).backward()
            adam.step()


def torch_predict(network: torch.nn.Module, xs: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return network(torch.from_numpy(xs)).numpy()


def jax_params(sizes: Sequence[int], flat: np.ndarray) -> list[Any]:
    layers = [(jnp.zeros((m, n)), jnp.zeros(n)) for m, n in pairwise(sizes)]
    zeros, unravel = ravel_pytree(layers)
    return unravel(jnp.asarray(flat[: len(zeros)]))


def jax_forward(layers: list[Any], x: Any, activation: str) -> Any:
    for weights, bias in layers[:-1]:
        x = getattr(jax.nn, activation)(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def jax_likelihood_gradient(activation: str) -> Callable[..., Any]:
    def loss(params: Any, x: Any, y: Any) -> Any:
        layers, log_std = params
        z = (y - jax_forward(layers, x, activation)) * jnp.exp(-log_std)
        return jnp.mean(jnp.sum(0.5 * z * z + log_std, axis=1))

    return jax.jit(jax.value_and_grad(loss))


def jax_epochs(activation: str, rate: float, epochs: int, rows: int) -> Callable[..., Any]:
    """A function of (layers, x, y, seed), with every step in one jitted scan."""
    adam = optax.adam(rate)

    @jax.jit
    def scan(layers: list[Any], x: Any, y: Any, minibatches: Any) -> list[Any]:
        def loss(layers: list[Any], index: Any) -> Any:
            return jnp.mean(jnp.square(jax_forward(layers, x[index], activation) - y[index]))

        def step(carry: Any, index: Any) -> Any:
            updates, state = adam.update(jax.grad(loss)(carry[0], index), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (layers, adam.init(layers)), minibatches)[0][0]

    def train(layers: list[Any], x: Any, y: Any, seed: int) -> list[Any]:
        # NumPy shuffles several times faster than jax.random.permutation on a CPU.
        rng = np.random.default_rng(seed)
        orders = np.stack([rng.permutation(len(x)) for _ in range(epochs)]).astype(np.int32)
        return jax.block_until_ready(scan(layers, x, y, orders.reshape(-1, rows)))

    return train
