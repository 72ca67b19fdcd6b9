"""Raw DeepSpeed keys: refused, read back, and without effect on the update."""

import json
import re
from pathlib import Path

import pytest

from launcher.config.compose import compose
from launcher.config.raw_keys import PASSED, why_idle
from launcher.errors import Refusal
from launcher.plan.memory import gpu_memory
from tests.plan.planning import plan_for
from tests.support.reference import check_against_reference
from tests.support.runs import SENSITIVE, new_run, train


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("fp16.enabled=true", "Use precision=fp16"),
        ("data_types.grad_accum_dtype=bf16", "always accumulated and reduced in FP32"),
        ("zero_optimization.stage=2", "Use parallel.zero"),
        ("zero_optimization.overlap_com=true", "nearest is deepspeed.zero_optimization.overlap_comm"),
        ("zero_optimization.overlap_comm=1", "true or false"),
        ("zero_optimization.reduce_bucket_size=auto", "whole number"),
        ("zero_optimization.reduce_bucket_size=1001", "even number"),
        ("zero_optimization.sub_group_size=1e9", "does nothing unless parallel.zero is 3"),
        ("zero_optimization.offload_param.pin_memory=true", "does nothing unless parallel.offload is all"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(Refusal, match=cause):
        compose([f"deepspeed.{override}"])


def test_the_plan_counts_the_bucket():
    job, key = ("hardware=h100-80g", "parallel.zero=2"), "deepspeed.zero_optimization.reduce_bucket_size"
    small, large = (gpu_memory(plan_for(*job, f"{key}={size}")).total for size in ("1e6", "1e9"))
    assert large - small > 2e9


def test_the_manual_lists_them():
    page = (Path(__file__).parents[2] / "docs/scripts.md").read_text()
    listed = re.findall(r"`([\w.]+)`", page[page.index("| passed through") :].partition("\n\n")[0])
    assert {key.removeprefix("zero_optimization.") for key in PASSED} <= set(listed)


@pytest.mark.parametrize(
    ("precision", "zero", "offload", "size"),
    [("bf16", 1, "none", 100), ("fp16", 2, "optimizer", 100), ("fp32", 3, "all", 0)],
)
def test_they_reach_deepspeed_and_leave_the_update_and_resuming_as_they_are(tmp_path, precision, zero, offload, size):
    from deepspeed.runtime.config import DeepSpeedConfig

    values = {key: size if kind is int else True for key, kind in PASSED.items() if not why_idle(key, zero, offload)}
    values["zero_optimization.reduce_bucket_size"] = 200  # smaller than any matrix
    layout = [f"precision={precision}", f"parallel.zero={zero}", f"parallel.offload={offload}", "train.micro_batch=2"]
    folder = new_run(tmp_path, *SENSITIVE, *layout, *(f"deepspeed.{key}={value}" for key, value in values.items()))
    parsed = DeepSpeedConfig(json.loads(folder.deepspeed_path.read_text()))
    for key, value in values.items():
        found = parsed
        for name in key.replace("zero_optimization", "zero_config").replace("stage3_", "").split("."):
            found = getattr(found, name)
        assert found == value
    if zero == 3:  # sub_group_size cuts up the state that a checkpoint reads
        train(folder, stop_after=2)
    check_against_reference(folder, train(folder))
