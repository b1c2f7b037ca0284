import copy

import numpy as np
import pytest
from helpers import BASELINES, episodes
from hypothesis import given
from hypothesis import strategies as st

import baselines_fit as bf


class FirstColumn:
    def predict(self, path):
        return np.asarray(path["observations"])[:, 0]


def test_truncation_bootstraps_and_termination_does_not():
    rewards = np.array([1.0, 1, 100])
    advantages = bf.gae(rewards, [0, 0, 0], [0, 10, np.nan], [0, 0, 1], [0, 1, 0], 0.5, 1)
    paths = [
        {
            "observations": [[0], [0]],
            "rewards": rewards[:2],
            "terminated": False,
            "final_observation": [10],
        },
        {"observations": [[0]], "rewards": rewards[2:], "final_observation": [10]},
    ]
    bf.add_advantages(paths, FirstColumn(), 0.5, 1)
    assert advantages.tolist() == [*paths[0]["advantages"], *paths[1]["advantages"]] == [4, 6, 100]
    assert paths[0]["returns"].tolist() == [4, 6]
    assert rewards.tolist() == [1, 1, 100]


@given(st.integers(0, 100), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_its_defining_sum(seed, discount, lam):
    rng = np.random.default_rng(seed)
    rewards, values, following = rng.normal(size=(3, 12, 2))
    terminated, truncated = rng.random((2, 12, 2)) < 0.15
    deltas, expected = rewards + discount * following * ~terminated - values, np.zeros((12, 2))
    for start, env in np.ndindex(12, 2):
        for t in range(start, 12):
            expected[start, env] += (discount * lam) ** (t - start) * deltas[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
    found = bf.gae(rewards, values, following, terminated, truncated, discount, lam)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    "kind", [*BASELINES, lambda width: bf.GaussianMLPBaseline(width, num_seq_inputs=3)]
)
def test_a_cut_path_ends_in_the_value_of_the_next_step(kind):
    baseline, (whole,) = kind(3), episodes(1, seed=1)
    baseline.fit(episodes())
    cut = {key: whole[key][:30] for key in ("observations", "rewards")}
    cut |= {"terminated": False, "final_observation": whole["observations"][30]}
    bf.add_advantages([cut, whole], baseline, 0.9, 1)
    np.testing.assert_allclose(whole["values"], baseline.predict(whole), atol=1e-5)
    assert cut["returns"][-1] == pytest.approx(
        cut["rewards"][-1] + 0.9 * whole["values"][30], abs=1e-5
    )
    np.testing.assert_allclose(cut["advantages"], cut["returns"] - cut["values"], atol=1e-9)
    bf.add_advantages([cut], baseline, 0.9, 0.5, lambda_returns=True)
    np.testing.assert_allclose(cut["returns"], cut["values"] + cut["advantages"])


def test_one_nan_observation_spoils_only_what_it_reaches():
    baseline, paths = bf.ValueBaseline(3), episodes()
    baseline.fit(paths)
    clean = copy.deepcopy(paths)
    paths[2]["observations"][5, 1] = np.nan
    with pytest.warns(bf.NonFiniteWarning, match="6 advantages .* path 2, step 5") as caught:
        bf.add_advantages(paths, baseline)
    bf.add_advantages(clean, baseline)
    clean[2]["advantages"][:6], clean[2]["valid"][:6] = 0, False
    assert len(caught) == 1
    for key in ("advantages", "valid"):
        np.testing.assert_array_equal([p[key] for p in paths], [p[key] for p in clean])


def test_bad_input_is_named_and_nothing_is_written():
    paths = episodes(2)
    paths[1]["terminated"] = False
    with pytest.raises(ValueError, match=r"paths\[1\] has no 'final_observation'"):
        bf.add_advantages(paths, FirstColumn())
    assert "values" not in paths[0]
    with pytest.raises(ValueError, match=r"values must have the rewards' shape \(2,\)"):
        bf.gae([1, 1], [[0], [0]], [0, 0], [0, 0], [0, 0], 1, 1)
