"""What is done with a trained policy: acting, evaluating, loading and exporting."""

import shutil
import sys

import gymnasium as gym
import numpy as np
import onnx
import pytest
from environments import Counting, Matching, Structured, Toy
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from helpers import assert_same_state, onnx_session, python

import baselines_fit as bf
from baselines_fit.algorithms.policy import Policy
from baselines_fit.cli.main import main
from baselines_fit.envs.nested import named_leaves

SPACES = [
    (spaces.Box(-50, 50, (3,)), spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))),
    (spaces.Box(0, 255, (2, 3), np.uint8), spaces.Box(-0.1, 0.1, (2, 2), np.float64)),
    (spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, ())),
    (Structured.observation_space, spaces.Discrete(4)),
    (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), spaces.Discrete(4)),
    *((space, space) for space in Matching.SPACES.values()),
]


def random_policy(observation_space, action_space):
    """Its actions vary with the observation, and its statistics are far from the identity."""
    policy = Policy(observation_space, action_space, "ppo", hidden_sizes=[7, 5], seed=0)
    state = policy.state_dict()
    rng = np.random.default_rng(0)
    for name in ("params", "x_mean"):
        state[name][:] = rng.normal(size=state[name].shape)
    state["x_std"][:] = rng.uniform(0.5, 4, size=state["x_std"].shape)
    policy.load_state_dict(state)
    return policy


def batch_of(space, rows=40):
    batched = batch_space(space, rows)
    batched.seed(0)
    batch = batched.sample()
    return batch, list(iterate(batched, batch))


@pytest.mark.parametrize(("observed", "taken"), SPACES, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 3, 40])
def test_a_batch_gets_the_actions_of_its_rows(observed, taken, rows):
    policy = random_policy(observed, taken)
    batch, singles = batch_of(observed, rows)
    actions = policy.act(batch)
    assert actions.shape == (rows, *taken.shape)
    assert actions.dtype == taken.dtype
    each = [policy.act(single) for single in singles]
    assert all(taken.contains(action) for action in each)
    np.testing.assert_allclose(actions, each, rtol=1e-5, atol=1e-6)


def test_sampled_actions_have_the_policys_distribution():
    gaussian = Policy(3, spaces.Box(0, 20, (1,)), "ppo", init_std=0.1, seed=0)
    actions = gaussian.act(np.zeros((100, 50, 3)), np.random.default_rng(0))
    assert (actions.mean(), actions.std()) == pytest.approx((10, 1), abs=0.05)
    categorical = Policy(3, spaces.MultiDiscrete([2, 3]), "ppo", seed=0)
    actions = categorical.act(np.zeros((6000, 3)), np.random.default_rng(0))
    assert np.unique(actions, axis=0, return_counts=True)[1] == pytest.approx([1000] * 6, rel=0.1)


def test_act_refuses_bad_rows():
    policy = random_policy(*SPACES[0])
    with pytest.raises(ValueError, match="finite"):
        policy.act([[0, 0, 0], [0, np.nan, 0]])
    with pytest.raises(ValueError, match=r"end with the axes \(3,\)"):
        policy.act(np.zeros((3, 2)))


def exported_actions(file, batch):
    onnx.checker.check_model(file, full_check=True)
    session = onnx_session(file)
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}
    leaves = named_leaves(batch, "observations")
    inputs = {
        each.name: leaves[each.name].astype(dtypes[each.type]) for each in session.get_inputs()
    }
    return session.run(["actions"], inputs)[0]


@pytest.mark.parametrize(("observed", "taken"), SPACES, ids=str)
def test_onnx_gives_the_same_actions(observed, taken, tmp_path):
    policy = random_policy(observed, taken)
    bf.export(policy, tmp_path / "policy.onnx")
    batch, _ = batch_of(observed)
    actions = exported_actions(tmp_path / "policy.onnx", batch)
    np.testing.assert_allclose(actions, policy.act(batch), rtol=1e-4, atol=1e-4, strict=True)
    assert all(taken.contains(np.asarray(action)) for action in actions)


class Stamped(Toy):
    """One part of its observation is a Unix time, which says what to do."""

    observation_space = spaces.Dict(
        time=spaces.Box(0, np.inf, (1,), np.float64), x=spaces.Box(-1, 1, (1,), np.float64)
    )

    def observe(self):
        x = super().observe().astype(np.float64)
        return {"time": 1.7e9 + 100 * x[:1], "x": x[1:]}


def test_onnx_takes_float64_only_where_float32_would_not_do(tmp_path):
    policy = bf.train(Stamped, iterations=5, seed=0).policy
    bf.export(policy, tmp_path / "policy.onnx")
    x = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    batch = {"time": 1.7e9 + 100 * x[:, :1], "x": x[:, 1:]}
    assert policy.act(batch).std() > 0.1
    found = exported_actions(tmp_path / "policy.onnx", batch)
    np.testing.assert_allclose(found, policy.act(batch), atol=1e-4)
    inputs = onnx_session(tmp_path / "policy.onnx").get_inputs()
    assert [each.type for each in inputs] == ["tensor(double)", "tensor(float)"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    arguments = {"g": 2.0, "max_episode_steps": 20}
    bf.train("Pendulum-v1", folder, algo="ppo", iterations=3, steps=256, env_kwargs=arguments)
    return folder


def test_evaluate_gives_the_returns_of_a_plain_loop(run):
    policy = bf.load(run)
    before = policy.state_dict()
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", g=2.0))
    for seed in (7, None, None):
        observation = env.reset(seed=seed)[0]
        for _ in range(200):
            observation = env.step(policy.act(observation))[0]

    def returns(given="Pendulum-v1", **more):
        more = {"env_kwargs": {"g": 2.0}, "seed": 7, **more}
        evaluation = bf.evaluate(policy, given, episodes=3, **more)
        assert evaluation.lengths.tolist() == [200] * 3
        return evaluation.returns.tolist()

    expected = pytest.approx(list(env.return_queue))
    assert returns() == expected
    assert returns(lambda g: gym.make("Pendulum-v1", g=g)) == expected
    assert returns(gym.wrappers.NormalizeReward(env), env_kwargs=None) == expected
    assert returns(sample=True) == returns(sample=True) != returns() != returns(seed=8)
    assert_same_state(policy, before, generator=True)


def test_an_episode_without_an_end_is_cut(monkeypatch):
    monkeypatch.setattr("baselines_fit.trainer.evaluate.MAX_EPISODE_STEPS", 30)
    policy = Policy(Counting(), Counting.action_space, "ppo")
    with pytest.warns(UserWarning, match="2 of 2 episodes had not ended"):
        assert bf.evaluate(policy, Counting(-1), episodes=2).lengths.tolist() == [30, 30]
    assert bf.evaluate(policy, Counting(30), episodes=1).lengths.tolist() == [30]


def test_env_stands_in_for_damaged_settings(run, tmp_path, capsys):
    copy = str(shutil.copytree(run, tmp_path / "copy"))
    (tmp_path / "copy" / "variant.json").write_text('{"env": ')
    assert main(["evaluate", copy]) == 2
    assert "pass --env" in capsys.readouterr().err
    assert main(["evaluate", copy, "--env", "Pendulum-v1", "--episodes", "1"]) == 0
    assert "only the arguments of --env-arg" in capsys.readouterr().err


def test_the_commands_use_the_runs_environment(run, tmp_path, capsys):
    policy = bf.load(run)
    kwargs = {"g": 2.0, "max_episode_steps": 9}
    returns, _ = bf.evaluate(policy, "Pendulum-v1", episodes=2, seed=0, env_kwargs=kwargs)
    assert main(["evaluate", str(run), "--episodes", "2", "--env-arg", "max_episode_steps=9"]) == 0
    *_, printed_returns, printed_lengths = map(str.split, capsys.readouterr().out.splitlines())
    assert float(printed_returns[1]) == pytest.approx(returns.mean(), rel=1e-3)
    assert printed_lengths[1] == "9"

    assert main(["export", str(run), "-o", str(tmp_path / "p.onnx")]) == 0
    batch, _ = batch_of(gym.make("Pendulum-v1").observation_space)
    np.testing.assert_allclose(
        exported_actions(tmp_path / "p.onnx", batch), policy.act(batch), 1e-3
    )


def test_a_video_has_the_episodes_frames(run, tmp_path):
    code = """
import sys, warnings
warnings.filterwarnings("ignore", ".*pkg_resources")
import imageio_ffmpeg
from baselines_fit.cli.main import main
assert main(["evaluate", sys.argv[1], "--episodes", "1", "--video", sys.argv[2]]) == 0
print(imageio_ffmpeg.count_frames_and_secs(sys.argv[2])[0])
"""
    assert python(code, run, tmp_path / "new" / "%a b.mp4").splitlines()[-1] == "21"


def test_a_stopped_run_gives_its_newest_checkpoint(run, tmp_path):
    stopped = shutil.copytree(run, tmp_path / "stopped")
    bf.train("Pendulum-v1", stopped, iterations=5, resume=True)
    newest = bf.load(stopped / "policy.npz")
    shutil.copy(run / "policy.npz", stopped)  # An extended run that is stopped has this one.
    assert_same_state(bf.load(stopped), newest, generator=True)
    (stopped / "policy.npz").unlink()
    assert main(["evaluate", str(stopped)]) == 0

    max(stopped.glob("checkpoints/*")).write_bytes(b"PK")
    with pytest.warns(UserWarning, match="going back to the checkpoint of step 4"):
        assert bf.load(stopped).state_dict()["x_count"] == 4 * 256
    shutil.copy(run / "policy.npz", stopped)
    shutil.rmtree(stopped / "checkpoints")
    assert_same_state(bf.load(stopped), bf.load(run))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "{run}", "--env", "CartPole-v1"], "the policy observes"),
        (["evaluate", "{run}", "--episodes", "0"], "--episodes must be"),
        (["evaluate", "{run}/model.npz"], "holds a Critic"),
        (["evaluate", "{empty}"], "holds no policy"),
        (["evaluate", "{run}", "--video", "{empty}/v.gif"], ".mp4"),
        (["export", "{run}", "-o", "{run}/policy.npz"], ".onnx"),
        (["export", "{run}", "-o", "{empty}/p.onnx"], '".[onnx]"'),
        (["evaluate", "{run}", "--video", "{empty}/v.mp4"], '".[video]"'),
    ],
)
def test_bad_input_gets_one_message(arguments, message, run, tmp_path, capsys, monkeypatch):
    for package in ("onnx", "moviepy"):
        monkeypatch.setitem(sys.modules, package, None)
    assert main([each.format(run=run, empty=tmp_path) for each in arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []
