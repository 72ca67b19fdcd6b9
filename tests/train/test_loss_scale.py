import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.amp import GradScaler
from torch.optim import SGD

from launcher.config.schema import LossScaleConfig
from launcher.train.loss_scale import LossScale, starting_scale
from tests.support.reference import check_against_reference
from tests.support.runs import SENSITIVE, new_run, train


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), max_size=15), st.integers(1, 4))
def test_the_scale_moves_as_torchs_own_scaler_does(overflows, window):
    config, weight = LossScaleConfig(window=window), tensor(1.0, requires_grad=True)
    ours, theirs = starting_scale(config, None), GradScaler("cpu", growth_interval=window)
    for overflowed in overflows:
        weight.grad = None
        theirs.scale(weight * (math.inf if overflowed else 1)).backward()
        theirs.step(SGD([weight], lr=0))
        theirs.update()
        ours = ours.after_step(config, overflowed)
        assert ours.scale == theirs.get_scale()


def test_hysteresis_the_minimum_and_a_static_scale():
    def scales(config):
        state = starting_scale(config, None)
        return [(state := state.after_step(config, True)).scale for _ in range(5)]

    assert scales(LossScaleConfig(initial=16, hysteresis=2, min=4)) == [16, 8, 4, 4, 4]
    assert scales(LossScaleConfig(initial=16, dynamic=False)) == [16] * 5


def test_a_changed_setting_wins_over_the_saved_scale():
    saved = LossScale(scale=512, initial=65536, clean_steps=7)
    assert starting_scale(LossScaleConfig(), saved) == saved
    assert starting_scale(LossScaleConfig(initial=64), saved) == LossScale(64, 64)
    assert starting_scale(LossScaleConfig(min=1024), saved).scale == 1024
    assert starting_scale(LossScaleConfig(dynamic=False), saved).scale == 65536
    assert starting_scale(None, saved) is None


@pytest.mark.parametrize("zero", [2, 3])
def test_a_clean_window_raises_the_scale_and_leaves_the_gradient_alone(tmp_path, zero):
    scaling = ["precision=fp16", "precision.loss_scale.initial=1024", "precision.loss_scale.window=1"]
    folder = new_run(tmp_path, *SENSITIVE, *scaling, f"parallel.zero={zero}")
    rows = train(folder)
    assert [row["loss_scale"] for row in rows] == [1024, 2048, 4096, 8192]
    check_against_reference(folder, rows)


@pytest.mark.parametrize(("zero", "offload"), [(1, "none"), (2, "optimizer"), (3, "none")])
def test_an_overflow_skips_the_step_and_lowers_the_scale_until_training_goes_on(tmp_path, zero, offload):
    layout = [f"parallel.zero={zero}", f"parallel.offload={offload}", "train.micro_batch=3", "train.steps=20"]
    folder = new_run(tmp_path, *SENSITIVE, *layout, "precision=fp16", f"precision.loss_scale.initial={2**32}")
    rows = train(folder)
    skips = [row["skipped"] for row in rows].index(False)
    assert 10 < skips < 19
    assert [row["loss_scale"] for row in rows[: skips + 1]] == [2 ** (32 - n) for n in range(skips + 1)]
    assert all(row["grad_norm"] is None and math.isfinite(row["loss"]) for row in rows[:skips])
    check_against_reference(folder, rows)
