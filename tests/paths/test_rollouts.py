"""Rollout files, through Python and through the command."""

import io
import zipfile

import numpy as np
import pytest
from helpers import ROOT, episodes

import baselines_fit as bf
from baselines_fit.cli.main import main

GOOD = {
    "observations": np.zeros((5, 2), np.float16),
    "rewards": np.ones(5),
    "lengths": [2, 3],
    "terminated": [True, False],
    "final_observations": np.ones((2, 2)),
    "iteration": [7, 3],
}


def npz(**change):
    stream = io.BytesIO()
    np.savez(
        stream, **{key: value for key, value in {**GOOD, **change}.items() if value is not None}
    )
    return stream.getvalue()


def declaring(shape):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive, archive.open("observations.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": shape}
        )
    return stream.getvalue()


def test_everything_comes_back(tmp_path):
    iterations = [episodes(2), [], episodes(1, length=1)]
    for path in iterations[0] + iterations[2]:
        path.update(actions=np.arange(len(path["rewards"])), terminated=True)
    iterations[0][1].update(terminated=False, final_observation=np.ones(3))
    bf.write_rollouts(tmp_path / "r.npz", iterations)
    np.testing.assert_equal(bf.read_rollouts(tmp_path / "r.npz"), iterations)


def test_iterations_are_sorted_and_columns_are_accepted(tmp_path):
    (tmp_path / "r").write_bytes(
        npz(rewards=np.ones((5, 1)), lengths=[2.0, 3.0], terminated=[1, 0])
    )
    found = [(p["rewards"].shape, p["terminated"]) for (p,) in bf.read_rollouts(tmp_path / "r")]
    assert found == [((3,), False), ((2,), True)]


def test_paths_that_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match=r"iterations\[1\]\[0\]\['observations'\]"):
        bf.write_rollouts(tmp_path / "r.npz", [episodes(1), episodes(1, width=2)])
    with pytest.raises(TypeError, match="list of lists"):
        bf.write_rollouts(tmp_path / "r.npz", episodes())
    assert not list(tmp_path.iterdir())


BAD_FILES = {
    "No such file": None,
    "is empty": b"",
    "not an .npz": b"\x89PNG\r\n",
    "truncated or damaged": npz()[:400],
    "damaged: Bad CRC": npz().replace(np.ones(5).tobytes(), np.zeros(5).tobytes()),
    "'rewards' is missing": npz(rewards=None),
    "add up to 6": npz(lengths=[3, 3]),
    "least is -1": npz(lengths=[6, -1]),
    "whole numbers, got 2.5": npz(lengths=[2.5, 2.5]),
    "'terminated' must have one number per episode": npz(terminated=[True]),
    "'final_observations' must have shape": npz(final_observations=np.ones((2, 3))),
    "real numbers": npz(rewards=list("abcde")),
    "pickled": npz(rewards=np.array([{}])),
    "format version 99": npz(format_version=99),
    "--max-bytes": declaring((2**40, 17)),
    "less data than it declares": declaring((2**29,)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_message(tmp_path, capsys, message):
    file = tmp_path / "rollouts.npz"
    if BAD_FILES[message] is not None:
        file.write_bytes(BAD_FILES[message])
    assert main(["fit", str(file), "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "rollouts.npz" in line
    assert not (tmp_path / "run").exists()


def test_the_limit_can_be_set(tmp_path, capsys):
    command = [
        "fit",
        str(ROOT / "examples/cartpole.npz"),
        "--out",
        str(tmp_path),
        "--baseline",
        "zero",
    ]
    assert main([*command, "--max-bytes", "1K"]) == 2
    assert "limit of 1,024" in capsys.readouterr().err
    assert main([*command, "--max-bytes", "1G"]) == 0


def test_flat_arrays_as_d4rl_has_them(tmp_path):
    rows = np.arange(6.0)[:, None]
    flags = {"terminals": [0.0, 1, 0, 0, 0, 0], "timeouts": np.arange(6) == 4}
    np.savez(
        tmp_path / "d.npz",
        observations=rows,
        next_observations=rows + 0.5,
        rewards=rows,
        actions=-rows,
        **flags,
    )
    (paths,) = bf.read_rollouts(tmp_path / "d.npz")
    found = [(len(p["actions"]), p["terminated"], p["cut"], *p["final_observation"]) for p in paths]
    assert found == [(2, True, False, 1.5), (3, False, False, 4.5), (1, False, True, 5.5)]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_d4rl_without_timeouts_splits_where_the_observations_jump(dtype, tmp_path):
    observations = np.array([0, 1, 2, 10, 11, 20, 21])[:, None] / 3
    np.savez(
        tmp_path / "d.npz",
        observations=observations,
        next_observations=(np.array([1, 2, 3, 11, 12, 21, 22])[:, None] / 3).astype(dtype),
        rewards=np.ones(7),
        terminals=np.arange(7) == 4,
    )
    (paths,) = bf.read_rollouts(tmp_path / "d.npz")
    found = [(len(p["rewards"]), p["terminated"], p["cut"]) for p in paths]
    assert found == [(3, False, False), (2, True, False), (2, False, True)]
    assert paths[0]["final_observation"] == 1


def rllab_paths():
    return [
        {
            **path,
            "terminated": True,
            "agent_infos": {"mean": path["observations"] + 1, "inner": {"a/b": path["rewards"]}},
            "env_infos": {},
        }
        for path in episodes(3)
    ]


def test_rllabs_dicts_of_arrays_round_trip(tmp_path):
    bf.write_rollouts(tmp_path / "r.npz", [rllab_paths()])
    np.testing.assert_equal(bf.read_rollouts(tmp_path / "r.npz"), [rllab_paths()])

    with np.load(tmp_path / "r.npz") as archive:
        assert archive["format_version"] == 2
        np.savez(tmp_path / "bad.npz", **{k: a for k, a in archive.items() if "mean" not in k})
    with pytest.raises(ValueError, match="'nested/keys' is damaged"):
        bf.read_rollouts(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("number", "change", "message"),
    [
        (1, {"env_infos": {"late": np.zeros(40)}}, "same keys as the first path's"),
        (0, {"env_infos": {1: np.zeros(40)}}, "under text keys"),
        (0, {"agent_infos/mean": np.zeros(40)}, "two entries"),
    ],
)
def test_dicts_that_could_not_be_read_back_are_refused(number, change, message, tmp_path):
    paths = rllab_paths()
    paths[number] |= change
    with pytest.raises((ValueError, TypeError), match=message):
        bf.write_rollouts(tmp_path / "r.npz", [paths])


def walks(lengths, terminated):
    """D4RL's arrays for episodes that each walk away from the origin."""
    rng = np.random.default_rng(0)
    states = [rng.normal(0.1, 0.05, (length + 1, 3)).cumsum(axis=0) for length in lengths]
    terminals = np.zeros(sum(lengths), bool)
    terminals[np.cumsum(lengths)[terminated] - 1] = True
    return {
        "observations": np.concatenate([each[:-1] for each in states]),
        "next_observations": np.concatenate([each[1:] for each in states]),
        "rewards": np.ones(len(terminals)),
        "terminals": terminals,
    }


def lengths_in(file, **arguments):
    return [len(path["rewards"]) for path in bf.read_rollouts(file, **arguments)[0]]


@pytest.mark.parametrize("noise", [0, 0.01])
def test_every_jump_splits_though_timeouts_mark_only_some(noise, tmp_path):
    arrays = walks([50, 50, 30, 50], [2])
    arrays["next_observations"] += np.random.default_rng(1).normal(0, noise, (180, 3))
    np.savez(tmp_path / "d.npz", **arrays, timeouts=np.arange(180) == 49)
    assert lengths_in(tmp_path / "d.npz") == [50, 50, 30, 50]


def test_rounding_is_no_jump(tmp_path):
    arrays = walks([50, 50], [])
    arrays["next_observations"][::3] += 1e-7
    np.savez(tmp_path / "d.npz", **arrays)
    assert lengths_in(tmp_path / "d.npz") == [50, 50]


def test_shuffled_steps_are_not_whole_episodes(tmp_path):
    order = np.random.default_rng(0).permutation(100)
    np.savez(tmp_path / "d.npz", **{k: a[order] for k, a in walks([50, 50], [0]).items()})
    (paths,) = bf.read_rollouts(tmp_path / "d.npz")
    assert len(paths) > 90
    assert all(path["cut"] != path["terminated"] for path in paths)


@pytest.mark.parametrize(
    ("lengths", "terminated", "limit"),
    [([1000, 1000, 300], [2], 1000), ([200] * 3, [], 200), ([40, 100, 60, 30], [0, 2, 3], 100)],
)
def test_terminals_alone_need_the_time_limit_if_it_ended_episodes(
    lengths, terminated, limit, tmp_path, capsys
):
    arrays = walks(lengths, terminated)
    del arrays["next_observations"]
    np.savez(file := tmp_path / "d.npz", **arrays, timeouts=np.zeros(sum(lengths), bool))
    command = ["fit", str(file), "--out", str(tmp_path / "run"), "--epochs", "1"]
    assert main(command) == 2
    assert "--time-limit" in capsys.readouterr().err
    assert main([*command, "--time-limit", str(limit)]) == 0
    assert main(["predict", str(tmp_path / "run"), str(file), "--time-limit", str(limit)]) == 0
    assert lengths_in(file, time_limit=limit) == lengths

    arrays["terminals"] = walks(lengths, slice(None))["terminals"]
    np.savez(file, **arrays)
    assert lengths_in(file) == lengths


def test_a_time_limit_that_recorded_episodes_exceed_is_refused():
    with pytest.raises(ValueError, match="over the time limit"):
        bf.read_rollouts(ROOT / "examples/cartpole.npz", time_limit=20)
