"""PPO, and the settings of the trainer."""

import json
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Glitch, Matching
from helpers import Row, assert_same_state, update_policy, without_times

import baselines_fit as bf
from baselines_fit.algorithms import ppo
from baselines_fit.algorithms.policy import Policy
from baselines_fit.cli.main import main


@pytest.mark.slow
def test_two_workers_learn():
    policy = bf.train("CartPole-v1", total_steps=20_000, workers=2, seed=0).policy
    assert bf.evaluate(policy, "CartPole-v1", seed=0).returns.mean() > 450


@pytest.mark.parametrize("kind", Matching.SPACES)
@pytest.mark.parametrize("algo", ["ppo", "trpo"])
def test_it_learns_every_kind_of_discrete_action(kind, algo, tmp_path):
    env = "environments:Matching-v0"
    kwargs = {"kind": kind}
    bf.train(env, tmp_path, algo=algo, iterations=15, steps=1000, env_kwargs=kwargs, discount=0.5)
    returns = bf.evaluate(bf.load(tmp_path / "policy.npz"), env, env_kwargs=kwargs).returns
    assert returns.tolist() == [10 * np.size(Matching.SPACES[kind].sample())] * 10


def random_path(rows, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "observations": rng.normal(size=(rows, 3)),
        "actions": rng.normal(size=(rows, 2)),
        "returns": np.zeros(rows),
        "advantages": rng.normal(size=rows),
        "valid": np.ones(rows, bool),
    }


def new_policy(**arguments):
    box = gym.spaces.Box
    return Policy(box(-9, 9, (3,)), box(-1, 1, (2,)), "ppo", seed=0, **arguments)


@pytest.mark.slow
def test_an_update_is_pytorchs():
    """One minibatch holds all the rows, so their order plays no part."""
    torch = pytest.importorskip("torch")
    path = random_path(ppo.AUTO_ROWS)
    policy = new_policy(hidden_sizes=[5], learning_rate=0.02, entropy=0.1, logger=Row())
    params = torch.tensor(policy.get_param_values(), dtype=torch.float64, requires_grad=True)
    x, actions, advantages = (
        torch.tensor(path[key]) for key in ("observations", "actions", "advantages")
    )
    x = (x - x.mean(0)) / x.std(0, correction=0)
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)

    def distribution():
        w1, b1, w2, b2, log_std = params.split([15, 5, 10, 2, 2])
        mean = torch.tanh(x @ w1.view(3, 5) + b1) @ w2.view(5, 2) + b2
        return torch.distributions.Normal(mean, log_std.exp())

    old_log_prob = distribution().log_prob(actions).sum(1).detach()
    adam = torch.optim.Adam([params], 0.01)
    for _ in range(ppo.PPOSettings().epochs):
        ratio = (distribution().log_prob(actions).sum(1) - old_log_prob).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        adam.zero_grad()
        (-gain.mean() - 0.1 * distribution().entropy().sum(1).mean()).backward()
        torch.nn.utils.clip_grad_norm_([params], 0.5)
        adam.step()
    assert ((ratio - 1).abs() > 0.2).any()
    update_policy(policy, path, remaining=0.5)
    np.testing.assert_allclose(policy.get_param_values(), params.detach(), atol=1e-4)


def test_the_rate_falls_over_the_run_and_while_the_kl_is_high():
    def rates_and_kls(rate):
        log = bf.train("Pendulum-v1", algo="ppo", iterations=25, learning_rate=rate, seed=0).log
        return np.array([[row["policy_LearningRate"], row["policy_MeanKL"]] for row in log]).T

    falling = 1 - np.arange(25) / 25
    np.testing.assert_allclose(rates_and_kls(1e-5)[0], 1e-5 * falling)
    rates, kls = rates_and_kls(0.05)
    assert kls[:5].max() > 2 * ppo.PPOSettings().target_kl > np.median(kls[-10:])
    assert rates[15] < 0.5 * 0.05 * falling[15]


def updated_in_a_group(group):
    policy = new_policy(group=group, logger=Row())
    path = {key: array[group.rank :: group.size] for key, array in random_path(100).items()}
    update_policy(policy, path)
    return policy.state_dict()


def test_workers_take_the_steps_of_one_process():
    first, second = bf.run_workers(updated_in_a_group, 2)
    assert_same_state(first, second)
    alone = new_policy(logger=Row())
    update_policy(alone, random_path(100))
    np.testing.assert_allclose(first["params"], alone.state_dict()["params"], atol=1e-5)


@pytest.mark.parametrize("rate", [1e3, 1e30, 1e39])
def test_an_update_that_diverges_is_rolled_back_and_replayed(rate, tmp_path, capsys):
    policy = new_policy(learning_rate=rate, logger=Row(), error_file=tmp_path / "e.jsonl")
    before = policy.state_dict()
    with pytest.warns(bf.NonFiniteWarning, match="rolled back"):
        (failure,) = update_policy(policy, random_path(300), remaining=0.5).failures
    assert_same_state(policy, before)
    assert main(["replay", str(failure.file)]) == 0
    assert f"Repeated: {failure.reason}" in capsys.readouterr().out


@pytest.mark.parametrize("what", [0, 1], ids=["observation", "reward"])
def test_a_nan_in_one_environment_costs_only_its_episode(what, tmp_path):
    glitches = iter([[], [200], [], []])
    with pytest.warns(bf.NonFiniteWarning):
        log = bf.train(
            lambda: Glitch(what, next(glitches)),
            tmp_path,
            algo="ppo",
            envs=4,
            steps=512,
            seed=0,
            iterations=12,
        ).log
    assert [row["Iteration"] for row in log if row["policy_RolledBack"]] == [1]
    assert log[1]["policy_MeanKL"] > 0
    assert np.nanmax([row["AverageReturn"] for row in log]) > 3 * log[0]["AverageReturn"]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("env", ["Pendulum-v1", "environments:Structured-v0"])
def test_a_resumed_run_ends_with_the_same_bits(env, workers, tmp_path):
    whole = tmp_path / "whole"
    arguments = {"algo": "ppo", "steps": 700, "envs": 3, "total_steps": 3400, "entropy": 0.01}
    bf.train(env, whole, **arguments, workers=workers, checkpoint_every=1)
    broken = shutil.copytree(whole, tmp_path / "broken")
    for file in [*broken.glob("*.npz"), *sorted(broken.glob("checkpoints/*"))[1:]]:
        file.unlink()

    assert len(bf.train(env, broken, workers=workers, resume=True).log) == 2
    logs = [without_times(bf.read_log(run).to_dict("records")) for run in (whole, broken)]
    assert logs[0] == logs[1]
    for name in ("policy.npz", "model.npz"):
        assert_same_state(bf.load(whole / name), bf.load(broken / name), generator=True)


def test_the_rate_of_an_extended_run_rises_slowly_until_it_meets_the_new_fall(tmp_path):
    command = ["train", "CartPole-v1", "--out", str(tmp_path), "--resume"]
    first = ["--steps", "10000", "--epochs", "1", "--learning-rate", "1e-5", "--total-steps", "4e4"]
    assert main([*command, *first]) == main(command) == 0
    assert main([*command, "--iterations", "10"]) == main(command) == 0
    assert main([*command, "--total-steps", "1.2e5"]) == 0
    rates = bf.read_log(tmp_path)["policy_LearningRate"] / 1e-5
    np.testing.assert_allclose(rates[:10], [1, 0.75, 0.5, 0.25, 0.35, 0.45, 0.4, 0.3, 0.2, 0.1])
    np.testing.assert_allclose(rates[10:], [2 / 12, 1 / 12])


def test_the_entropy_bonus_does_not_raise_an_idle_std_without_end():
    def idle():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 0.0)

    entropies = [row["policy_Entropy"] for row in bf.train(idle, iterations=60, seed=0).log]
    assert max(entropies) == pytest.approx(0.5 * np.log(2 * np.pi * np.e) + 1)  # The std is e.


def own_critic(env, **arguments):
    return bf.Critic(env, **arguments)


def limited(steps):
    return gym.make("Pendulum-v1", max_episode_steps=steps)


@pytest.mark.parametrize(
    ("env", "settings", "discount"),
    [
        (partial(limited, 999), {}, 0.99),
        (partial(limited, 1000), {}, 0.995),
        (partial(limited, 1000), {"baseline": "linear"}, 0.995),
        (lambda: gym.vector.AsyncVectorEnv([partial(limited, 1000)]), {}, 0.995),
        (lambda: gym.wrappers.TimeLimit(limited(1000), 50), {}, 0.99),
        (lambda: limited(1000).unwrapped, {}, 0.99),
        (partial(limited, 1000), {"discount": 0.99}, 0.99),
        (partial(limited, 1000), {"baseline": own_critic}, 0.99),
        (partial(limited, 1000), {"algo": "vpg"}, 0.99),
    ],
)
def test_a_long_time_limit_lengthens_the_default_horizon(env, settings, discount, tmp_path):
    baseline = bf.train(env, tmp_path, iterations=1, steps=64, **settings).baseline
    assert json.loads((tmp_path / "variant.json").read_text())["discount"] == discount
    assert getattr(baseline, "discount", discount) == discount


SETTINGS = [
    ("ppo", "envs", 2, ["--envs", "2"]),
    ("ppo", "env_kwargs", {"g": 2.5}, ["--env-arg", "g=2.5"]),
    ("ppo", "hidden_sizes", [8, 4], ["--hidden-sizes", "8", "4"]),
    ("trpo", "hidden_sizes", [8, 4], ["--hidden-sizes", "8,4"]),
    ("vpg", "hidden_sizes", [], ["--hidden-sizes"]),
    ("ppo", "learning_rate", 1e-4, ["--learning-rate", "1e-4"]),
    ("vpg", "learning_rate", 1e-4, ["--learning-rate", "1e-4"]),
    ("trpo", "step_size", 1e-3, ["--step-size", "1e-3"]),
    ("ppo", "entropy", 0.5, ["--entropy", "0.5"]),
    ("trpo", "entropy", 0.5, ["--entropy", "0.5"]),
    ("vpg", "entropy", 0.5, ["--entropy", "0.5"]),
    ("ppo", "init_std", 0.1, ["--init-std", "0.1"]),
    ("ppo", "gae_lambda", 0.5, ["--gae-lambda", "0.5"]),
]


@pytest.mark.parametrize(("algo", "name", "value", "flags"), SETTINGS)
def test_a_setting_has_its_effect_and_is_recorded(algo, name, value, flags, tmp_path):
    def params(**setting):
        trained = bf.train("Pendulum-v1", algo=algo, iterations=2, steps=64, seed=0, **setting)
        return trained.policy.get_param_values().tolist()

    short = ["--algo", algo, "--iterations", "2", "--steps", "64", "--out", str(tmp_path)]
    assert main(["train", "Pendulum-v1", *short, *flags]) == 0
    assert json.loads((tmp_path / "variant.json").read_text())[name] == value
    assert bf.load(tmp_path).get_param_values().tolist() == params(**{name: value}) != params()


def test_the_first_std_and_the_entropy_bonus():
    def entropies(**settings):
        log = bf.train("Pendulum-v1", algo="ppo", iterations=3, seed=0, **settings).log
        return [row["policy_Entropy"] for row in log]

    first, *_, last = entropies(init_std=0.1, entropy=1)
    assert first == pytest.approx(np.log(0.1 * np.sqrt(2 * np.pi * np.e)))
    assert last > first + 0.05


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--algo", "ppo", "--step-size", "0.01"],
            "step_size is not a setting of ppo, only of trpo",
        ),
        (
            ["--algo", "trpo", "--learning-rate", "0.01"],
            "learning_rate is not a setting of trpo, only of ppo",
        ),
        (["--init-std", "0.5"], "init_std needs actions in a Box"),
        (["--iterations", "3", "--total-steps", "9"], "not allowed with"),
        (["--total-steps", "1.5"], "--total-steps"),
        (["--steps", "4", "--envs", "5"], "raise steps"),
        (["--entropy", "-1"], "entropy must be"),
        (["--hidden-sizes", "0"], "hidden_sizes must be"),
        (["--env-arg", "gravity"], "KEY=VALUE"),
        (["--env-arg", "gravity=1"], "gravity"),
        (["--tag", "a=1", "--tag", "a=2"], "more than once"),
    ],
)
def test_a_wrong_setting_gets_one_message(flags, message, tmp_path, capsys):
    assert main(["train", "CartPole-v1", *flags, "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_an_argument_that_fails_at_the_first_step_leaves_no_run(tmp_path, capsys):
    assert main(["train", "Pendulum-v1", "--env-arg", "g=9,81", "--out", str(tmp_path / "r")]) == 2
    assert "cannot step with {'g': [9, 81]}" in capsys.readouterr().err
    assert not (tmp_path / "r").exists()


def test_a_resumed_run_gives_the_environment_the_same_arguments(tmp_path):
    seen = []

    def make(shape):
        seen.append(shape)
        return gym.make("CartPole-v1")

    bf.train(make, tmp_path, iterations=2, steps=9, envs=1, env_kwargs={"shape": (2, np.int64(3))})
    bf.train(make, tmp_path, iterations=1, resume=True)
    assert seen == [[2, 3]] * 2
    assert json.loads((tmp_path / "variant.json").read_text())["iterations"] == 2
    with pytest.raises(TypeError, match="keys are text"):
        bf.train(make, env_kwargs={"shape": {1: 2}})
    for file in sorted(tmp_path.glob("checkpoints/*"))[1:]:
        file.unlink()
    with pytest.warns(UserWarning, match="untrained"):
        bf.load(tmp_path)


@pytest.mark.parametrize("text", ["false", "False", "FALSE"])
def test_tags_and_arguments_keep_their_types(text, tmp_path, capsys):
    flags = ["--env-arg", f"is_slippery={text}", "--env-arg", "map_name=8x8", "--steps", "10"]
    tags = ["--tag", "note=a=b", "--tag", "sizes=(1, 2)", "--tag", "rate=1e-3"]
    command = [
        "train",
        "FrozenLake-v1",
        "--algo",
        "trpo",
        "--iterations",
        "1",
        "--out",
        str(tmp_path),
    ]
    assert main([*command, *flags, *tags]) == main([*command, "--resume"]) == 0
    settings = json.loads((tmp_path / "variant.json").read_text())
    assert settings["env_kwargs"] == {"is_slippery": False, "map_name": "8x8"}
    assert settings["tags"] == {"note": "a=b", "sizes": [1, 2], "rate": 1e-3}
    assert settings["init_std"] is settings["learning_rate"] is None


@pytest.mark.parametrize(("parts", "std"), [(1, 0.6), (16, 0.25)])
def test_the_first_noise_is_no_longer_than_one(parts, std):
    policy = Policy(3, gym.spaces.Box(-1, 1, (parts,)), "ppo", seed=0)
    actions = policy.act(np.zeros((5000, 3)), np.random.default_rng(0))
    assert np.quantile(np.abs(actions), 0.6827) == pytest.approx(std, rel=0.05)
