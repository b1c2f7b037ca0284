"""The training loop, its hooks and checkpoints."""

import copy

import numpy as np
import pytest
from helpers import assert_same_state, regression, unbounded

import baselines_fit as bf

XS, YS = regression()
EVENTS = ["before_run", "before_epoch", "before_step", "on_step", "after_step"]
EVENTS += ["on_epoch", "after_epoch", "after_run"]


def test_events_come_in_a_fixed_order():
    seen, stages = [], ["evaluate", "anneal", "log", "checkpoint"]

    def hook(stage):
        methods = {
            event: lambda self, loop, event=event: seen.append((event, stage)) for event in EVENTS
        }
        return type("Spy", (bf.Hook,), {"stage": stage, **methods})()

    bf.TrainingLoop(print, max_epochs=1, hooks=[hook(stages[i]) for i in (2, 0, 3, 1)]).run()
    assert seen == [
        (e, s) for e in EVENTS for s in (stages[::-1] if e.startswith("after") else stages)
    ]


def test_limits_metrics_and_timers(tmp_path):
    def step(batch):
        with loop.timer("Time"):
            loop.record("mean", [batch, 1], weight=batch)
        return {"plain": batch}

    with bf.TabularLogger(tmp_path) as log:
        loop = bf.TrainingLoop(
            step, lambda epoch: [1, 2, 3], max_epochs=9, max_steps=5, hooks=[bf.Logging(log)]
        )
        loop.run()
    frame = bf.read_log(tmp_path)
    assert (frame.pop("Time") > 0).all()
    assert frame.to_dict("list") == {
        "Iteration": [0, 1],
        "mean_0": [14 / 6, 5 / 3],
        "mean_1": [1, 1],
        "plain": [2, 1.5],
    }


def test_run_cannot_be_entered_twice():
    loop = bf.TrainingLoop(lambda batch: loop.run(), max_epochs=1)
    with pytest.raises(RuntimeError, match="within this loop's own run"):
        loop.run()


def test_validation_early_stopping_and_annealing():
    model, states = unbounded(optimizer=bf.AdamOptimizer(0.02, 20, 8)), []
    stopping = bf.EarlyStopping(model, 3)

    def step(epoch):
        assert model.optimizer.learning_rate == 0.02 * 0.9 ** (epoch // 2)
        model.fit(XS[:16], YS[:16])
        states.append((-model.predict_log_likelihood(XS[16:], YS[16:]).mean(), model.state_dict()))

    hooks = [
        stopping,
        bf.Annealing(model, 0.9, every=2),
        bf.Validation(model, XS[16:], YS[16:], batch_size=280),
    ]
    bf.TrainingLoop(step, max_epochs=100, hooks=hooks).run()
    assert len(states) == stopping.best_epoch + 3 < 100
    loss, state = min(states, key=lambda pair: pair[0])
    assert stopping.best_value == pytest.approx(loss)
    assert_same_state(model, state)


def test_resuming_within_an_epoch(tmp_path):
    steps_taken = []

    def run(crash_at):
        def step(batch):
            assert loop.step != crash_at
            steps_taken.append(loop.step)
            stats.update([batch])
            return {"batch": batch}

        stats, loop = (
            bf.RunningMeanStd(0),
            bf.TrainingLoop(step, lambda epoch: range(5), max_epochs=2),
        )
        checkpoints = bf.Checkpoints(tmp_path, {"stats": stats, "loop": loop})
        checkpoints.restore(missing="fresh")
        loop.hooks.append(bf.Checkpointing(checkpoints, every_steps=2))
        loop.run()
        return stats.count, stats.mean, loop.metrics["batch"]

    with pytest.raises(AssertionError):
        run(crash_at=9)
    steps_taken.clear()
    assert run(crash_at=None) == pytest.approx((10, 2, 2))
    assert steps_taken == [8, 9]  # A run that started afresh would end with the same figures.


@pytest.fixture
def saved(tmp_path):
    stats = bf.RunningMeanStd(0)
    checkpoints = bf.Checkpoints(tmp_path, {"stats": stats}, keep=3)
    for step in range(8, 13):
        stats.update([step])
        file = checkpoints.save(step)
    return checkpoints, stats, file


def test_the_newest_stay_and_any_can_be_chosen(saved):
    checkpoints, stats, _ = saved
    assert checkpoints.steps() == [10, 11, 12]
    assert (checkpoints.restore(10), stats.count) == (10, 3)
    assert (checkpoints.restore(), stats.count) == (12, 5)
    with pytest.raises(FileNotFoundError, match=r"step 8; it has \[10, 11, 12\]"):
        checkpoints.restore(8)
    checkpoints.restore(10)
    checkpoints.save(11)
    assert (checkpoints.restore(), stats.count) == (11, 3)


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-30], lambda d: b"", lambda d: d[:200] + bytes(60) + d[260:]]
)
def test_a_damaged_checkpoint_falls_back(saved, damage):
    checkpoints, stats, file = saved
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match="going back to the checkpoint of step 11"):
        assert (checkpoints.restore(), stats.count) == (11, 4)
    with pytest.raises(ValueError, match="no checkpoint could be read"):
        checkpoints.restore(12)


def test_no_checkpoint_or_the_wrong_one(saved, tmp_path):
    checkpoints, stats, file = saved
    empty = bf.Checkpoints(tmp_path / "none", {"stats": stats})
    assert empty.restore(missing="fresh") is None
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        empty.restore()
    with pytest.raises(ValueError, match=r"not \['model'\]"):
        bf.Checkpoints(tmp_path, {"model": unbounded()}).restore()
    np.savez(file, format_version=2)
    with pytest.raises(ValueError, match="upgrade"):
        checkpoints.restore()


def test_a_restore_that_fails_changes_no_object(tmp_path):
    first = bf.RunningMeanStd(0)
    bf.Checkpoints(tmp_path, {"a": bf.RunningMeanStd(5), "b": bf.RunningMeanStd()}).save(0)
    with pytest.raises(ValueError, match="shape"):
        bf.Checkpoints(tmp_path, {"a": first, "b": bf.RunningMeanStd(shape=2)}).restore()
    assert first.count == 0


def test_tensorboard_reads_back_what_was_kept(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for first, rows in [(0, 7), (100, 5)]:
        with bf.TabularLogger(tmp_path) as log:
            log.load_state_dict({"rows": 3 if first else 0})
            log.add_tensorboard_output(tmp_path / "board", keys=["vf_*", "[x]"], every=2)
            for row in range(rows):
                for key, value in {
                    "vf_Loss": first + row,
                    "vf_Note": "text",
                    "[x]": 1,
                    "other": 1,
                }.items():
                    log.record_tabular(key, value)
                log.dump_tabular()
    events = reader.EventAccumulator(str(tmp_path / "board")).Reload()
    assert events.Tags()["scalars"] == ["vf_Loss", "[x]"]
    assert [(e.step, e.value) for e in events.Scalars("vf_Loss")] == [
        (0, 0),
        (2, 2),
        (4, 101),
        (6, 103),
    ]


def adam_model(rate=1e-3, **arguments):
    return unbounded(optimizer=bf.AdamOptimizer(rate, 1, 64), **arguments)


@pytest.mark.parametrize("assigned", [bf.AdamOptimizer(0.02, 2, 32), bf.LbfgsOptimizer(3)])
def test_a_checkpoint_brings_back_an_assigned_optimizer(assigned, tmp_path):
    xs, ys = regression()
    model = adam_model()
    model.optimizer = assigned
    model.fit(xs, ys)
    bf.Checkpoints(tmp_path / "first", {"model": model}).save(1)
    between = adam_model()
    bf.Checkpoints(tmp_path / "first", {"model": between}).restore()
    bf.Checkpoints(tmp_path / "second", {"model": between}).save(1)
    last = adam_model()
    bf.Checkpoints(tmp_path / "second", {"model": last}).restore()

    assert last.optimizer == assigned
    model.fit(xs, ys)
    last.fit(xs, ys)
    assert_same_state(model, last, generator=True)


def test_a_checkpoint_names_the_settings_that_it_does_not_restore(tmp_path):
    bf.Checkpoints(tmp_path, {"model": adam_model(), "critic": bf.Critic(3)}).save(1)
    model = adam_model(0.5)
    with pytest.warns(UserWarning, match="'model' had optimizer = .*0.001.* goes on with .*0.5"):
        bf.Checkpoints(tmp_path, {"model": model}).restore()
    assert model.optimizer.learning_rate == 0.5
    with pytest.warns(UserWarning, match="'critic' had discount = 0.99, and goes on with 0.9"):
        bf.Checkpoints(tmp_path, {"critic": bf.Critic(3, discount=0.9)}).restore()


def test_a_new_rate_is_restored_from_a_copy_and_beside_other_new_settings(tmp_path):
    saved = adam_model()
    saved.optimizer = bf.AdamOptimizer(0.02, 1, 64)
    bf.Checkpoints(tmp_path, {"model": copy.deepcopy(saved)}).save(1)
    model = unbounded(optimizer=bf.AdamOptimizer(1e-3, 1, 256))
    with pytest.warns(UserWarning, match="64.* goes on with .*256"):
        bf.Checkpoints(tmp_path, {"model": model}).restore()
    assert model.optimizer == bf.AdamOptimizer(0.02, 1, 256)


def test_a_restore_that_fails_leaves_the_optimizer(tmp_path):
    saved = adam_model()
    saved.optimizer = bf.LbfgsOptimizer()
    bf.Checkpoints(tmp_path, {"model": saved, "other": adam_model()}).save(1)
    model = adam_model()
    model.fit(*regression())
    before = model.state_dict()
    with pytest.raises(ValueError, match="shape"):
        bf.Checkpoints(tmp_path, {"model": model, "other": adam_model(width=5)}).restore()
    assert model.optimizer == adam_model().optimizer
    assert_same_state(model, before, generator=True)


def test_annealing_that_is_added_after_a_restore_does_not_anneal_twice(tmp_path):
    def rate_after(epochs):
        model = adam_model(1.0)
        loop = bf.TrainingLoop(lambda epoch: None, max_epochs=epochs)
        checkpoints = bf.Checkpoints(tmp_path, {"model": model, "loop": loop})
        checkpoints.restore(missing="fresh")
        loop.hooks += [bf.Annealing(model, 0.5), bf.Checkpointing(checkpoints)]
        loop.run()
        return model.optimizer.learning_rate

    assert [rate_after(2), rate_after(3)] == [0.25, 0.125]
