"""Many runs on one set of four ranks, since starting the ranks costs as much as a run."""

from launcher.track.jsonl import read_metrics
from tests.support.ranks import on_ranks
from tests.support.reference import check_against_reference
from tests.support.runs import QUICK, SENSITIVE, new_run, work

FOUR = [*QUICK, *SENSITIVE, "cluster.gpus_per_node=4", "train.steps=3", "train.global_batch=8", "train.micro_batch=1"]
TWO_NODES = ["cluster=torchrun", "cluster.nodes=2", "cluster.gpus_per_node=2"]
LLAMA = ["model.config.hidden_size=32", "model.config.intermediate_size=52", "model.config.num_attention_heads=4"]


def run_of(path, overrides, model=LLAMA):
    return new_run(path, *overrides, base=(*FOUR, *model))


def work_each(folders):
    for folder in folders:
        work(folder)


def train_all(folders):
    on_ranks(4, work_each, sorted(folders, key=lambda folder: folder.read_plan()["zero"]))  # ZeRO-3's patches stay


def check(folder):
    """Against one process of plain PyTorch: each loss and gradient norm, the weights' change, and validation."""
    rows = read_metrics(folder.metrics_path)
    assert len(rows) == folder.read_plan()["steps"] and not all(row["skipped"] for row in rows)
    check_against_reference(folder, rows)
    return rows
