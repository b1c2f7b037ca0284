"""SOAP against its equations in float64, and on a problem whose answer is known."""

import numpy as np
import pytest
from groups import on_shared_memory

from baselines_fit.data.batch import Batch
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.losses import Loss
from baselines_fit.networks.layers import mlp
from baselines_fit.networks.network import Network
from baselines_fit.optimizers.context import Context
from baselines_fit.optimizers.descent import Schedule, adam_entries, descend
from baselines_fit.optimizers.soap import BETAS, Pass, soap, soap_entries
from baselines_fit.parallel.group import ALONE, gather


class Squares(Loss):
    def __call__(self, outputs, batch):
        errors = outputs - batch["targets"]
        return np.square(errors).sum(axis=1) / 2, errors


def problem(widths, rows):
    rng = np.random.default_rng(0)
    network = Network(widths[0], widths[-1], mlp(widths, "tanh"))
    state = {"params": network.initial_params(rng, "float32"), **soap_entries(network)}
    shapes = {"inputs": (rows, widths[0]), "targets": (rows, widths[-1])}
    batch = Batch({name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()})
    return build_engine("fused", network, "float32"), state, batch


def context_of(batch, group=ALONE):
    return Context(group, np.random.default_rng(0), 1, gather(group, len(batch)))


@pytest.mark.parametrize("widths", [(3, 1), (17, 128, 33, 7), (310, 20, 2), (5, 310, 3)])
def test_the_steps_are_adams_in_the_bases(widths):
    engine, state, batch = problem(widths, rows=90)
    rng = np.random.default_rng(1)
    for name in [name for name in state if name.endswith("basis")]:
        state[name] = np.linalg.qr(rng.normal(size=state[name].shape)).Q.astype(np.float32)
    found = soap(engine, Squares(), state, batch, Pass(3, 0.01, 1e-3), context_of(batch))

    params = state["params"].astype(np.float64)
    first, second = np.zeros((2, len(params)))
    for step in (1, 2, 3):
        rows = batch.select(slice(30 * step - 30, 30 * step))
        sums = engine.sums(np.float32(params), rows, Squares(), 1, with_gradient=True)
        start = 0
        for layer, shape in enumerate(zip(np.add(widths[:-1], 1), widths[1:], strict=True)):
            span = slice(start, start := start + shape[0] * shape[1])
            left, right = (state.get(f"{layer}.{k}.basis", np.eye(shape[k])) for k in (0, 1))
            rotated = (left.T @ sums.gradient[span].reshape(shape) @ right).ravel() / 30
            first[span] = BETAS[0] * first[span] + (1 - BETAS[0]) * rotated
            second[span] = BETAS[1] * second[span] + (1 - BETAS[1]) * rotated**2
            scale = np.sqrt(second[span] / (1 - BETAS[1] ** step)) + 1e-3
            change = first[span] / (1 - BETAS[0] ** step) / scale
            params[span] -= 0.01 * (left @ change.reshape(shape) @ right.T).ravel()
    np.testing.assert_allclose(found["params"], params, atol=1e-5)


def test_it_solves_a_regression_on_correlated_inputs_where_adam_is_slow():
    engine, state, _ = problem((20, 4), rows=1)
    rng = np.random.default_rng(0)
    mixing = np.geomspace(1, 0.03, 20)[:, None] * np.linalg.qr(rng.normal(size=(20, 20))).Q
    weights = rng.normal(size=(20, 4)) / 3
    of_adam = {"params": state["params"], **adam_entries(84, "float32")}
    for rate in np.linspace(0.03, 0, 160):
        inputs = np.float32(rng.normal(size=(512, 20)) @ mixing)
        batch = Batch({"inputs": inputs, "targets": np.float32(inputs @ weights)})
        context = context_of(batch)
        state = soap(engine, Squares(), state, batch, Pass(8, rate, 0.0), context)
        of_adam = descend(engine, Squares(), of_adam, batch, Schedule(8, 1, rate, rate), context)
    errors = [np.abs(each["params"][:80] - weights.ravel()).max() for each in (state, of_adam)]
    assert errors[0] < 0.001 < 0.05 < errors[1]


def trained_on_a_share(group):
    """Rank 0 has two thirds of each minibatch."""
    engine, state, batch = problem((6, 24, 3), rows=120)
    owners = np.arange(120) % 3 // 2 if group.size > 1 else np.zeros(120)
    batch = batch.select(np.flatnonzero(owners == group.rank))
    return soap(engine, Squares(), state, batch, Pass(1, 0.01, 1e-3), context_of(batch, group))


def test_ranks_take_the_step_of_one_process_and_agree_to_the_bit():
    first, second = on_shared_memory(trained_on_a_share, 2)
    np.testing.assert_equal(first, second)
    alone = trained_on_a_share(ALONE)
    for name in ("params", "0.0.covariance", "1.1.covariance"):
        np.testing.assert_allclose(first[name], alone[name], atol=1e-5)
