"""Trains a split model under every precision, stage and offload, and holds each run against plain PyTorch.

    python -m tests.parallel.every_layout

It takes minutes, so it is not part of `make test`.
"""

import tempfile
from itertools import product
from pathlib import Path

from tests.parallel.layouts import check, run_of, work_each
from tests.support.ranks import on_ranks

LAYOUTS = [*product((1, 2, 3), ("none", "optimizer")), (3, "all")]
# The second of the two steps shows the first's update, and the low limit clips both.
JOB = ["parallel.tensor=2", "parallel.sequence=2", "train.steps=2", "train.global_batch=4", "train.micro_batch=2"]
JOB += ["optimizer.clip=0.5", "numerics.every=0"]


def main():
    cases = [
        [f"precision={precision}", f"parallel.zero={zero}", f"parallel.offload={offload}"]
        + ["precision.loss_scale.initial=1024"] * (precision == "fp16")
        for (zero, offload), precision in product(LAYOUTS, ("fp32", "bf16", "fp16"))
    ]
    with tempfile.TemporaryDirectory() as root:
        folders = [run_of(Path(root, str(index)), [*JOB, *case]) for index, case in enumerate(cases)]
        on_ranks(4, work_each, folders, timeout_s=3600)
        for case, folder in zip(cases, folders, strict=True):
            assert all(row["grad_norm"] > 0.5 and not row["skipped"] for row in check(folder))
            print("matches:", *case)


if __name__ == "__main__":
    main()
