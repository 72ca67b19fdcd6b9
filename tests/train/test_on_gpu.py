"""The real command on one GPU: the fast path against the plain one, on real text."""

import subprocess
import sys
from statistics import fmean

import pytest
import torch

from launcher.track.jsonl import read_metrics

JOB = ["cluster.gpus_per_node=1", "train.steps=200", "data.seq_len=256", "optimizer.lr=1e-3", "wandb.mode=disabled"]
JOB += ["model.config.hidden_size=256", "model.config.intermediate_size=768", "model.config.num_hidden_layers=4"]

pytestmark = pytest.mark.gpu


def last_losses(path, *overrides):
    subprocess.run([sys.executable, "-m", "launcher", "train", *JOB, *overrides, f"run.dir={path}"], check=True)
    return fmean(row["loss"] for row in read_metrics(path / "metrics.jsonl")[-20:])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return last_losses(tmp_path_factory.mktemp("plain"), "precision=bf16", "train.fast_path=false")


@pytest.mark.parametrize(
    ("precision", "zero", "tolerance"), [("bf16", 1, 0.01), ("bf16", 3, 0.01), ("fp16", 2, 0.01), ("fp8", 1, 0.02)]
)
def test_200_steps_of_the_fast_path_follow_the_plain_path(tmp_path, plain, precision, zero, tolerance):
    if precision == "fp8" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("fp8 needs an H100 or later")
    assert last_losses(tmp_path, f"precision={precision}", f"parallel.zero={zero}") == pytest.approx(
        plain, rel=tolerance
    )
