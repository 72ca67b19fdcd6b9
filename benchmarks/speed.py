"""`halfstep train` beside its peers on one GPU, and what each recipe and FP32 role costs.

    pip install torchao liger-kernel torchtitan==0.2.2
    python benchmarks/speed.py [ROW...]

With no GPU it takes small models, and leaves out the peers that need one. A row that fails ends no other.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import torch

from launcher.cli.output import table
from launcher.launch.job import plan_job
from launcher.launch.request import new_request
from launcher.track.jsonl import read_metrics

GPU = torch.cuda.is_available()
PEERS = Path(__file__).with_name("peers")
STEPS, WARM_UP_STEPS, GLOBAL_BATCH = 10, 2, 16
COMMON = ["cluster.nodes=1", "cluster.gpus_per_node=1", "data.tokenizer=bytes", f"train.global_batch={GLOBAL_BATCH}"]
COMMON += [f"train.steps={STEPS}", "checkpoint.enabled=false", "wandb.mode=offline", "data.validation_share=0"]
SMALL = ["model.config.num_hidden_layers=2", "model.config.hidden_size=256", "model.config.vocab_size=512"]
SMALL += ["model.config.num_attention_heads=8", "data.seq_len=64"]
LLAMA = ["recipe=llama-1b", *([] if GPU else [*SMALL, "model.config.intermediate_size=512"])]
GPT3 = ["recipe=gpt3-1.3b", "model.config.dropout=0"]
GPT3 += [] if GPU else [*SMALL, "model.config.ffn_dim=512", "model.config.word_embed_proj_dim=256"]


@dataclass(frozen=True)
class Row:
    against: str | None = None
    settings: tuple[str, ...] = ()
    peer: str | None = None
    micro_batch: int = 4
    model: tuple[str, ...] = tuple(LLAMA)


ROWS = {
    "stock": Row(peer="stock", micro_batch=2),
    "liger": Row("stock", peer="liger"),
    "titan": Row("stock", peer="titan"),
    "bf16": Row("stock"),
    "bf16-batch-2": Row("stock", micro_batch=2),  # for memory, at the stock stack's micro-batch
    "zero-3": Row("bf16", ("parallel.zero=3",)),
    "fp16": Row("bf16", ("precision=fp16", "precision.loss_scale.initial=1024")),  # a skipped step would be quicker
    "fp8": Row("bf16", ("precision=fp8",)),
    "tf32": Row("bf16", ("precision=tf32",), micro_batch=1),
    "fp32": Row("bf16", ("precision=fp32",), micro_batch=1),
    "no-fp32-layers": Row("bf16", ("precision.fp32_layers=[]",)),
    **{
        role: Row("no-fp32-layers", (f"precision.fp32_layers=[{role}]",))
        for role in ("norm", "head", "embedding", "attention", "residual")
    },
    "gpt3-stock": Row(peer="stock", model=tuple(GPT3)),
    "gpt3": Row("gpt3-stock", model=tuple(GPT3)),
}


def run(*command):
    done = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout


def measure(row, folder):
    layout = ["parallel.zero=1", "parallel.offload=none", f"train.micro_batch={row.micro_batch}"]
    overrides = [*row.model, *COMMON, *layout, *row.settings]
    job = plan_job(new_request(overrides, []))
    plan, seq_len = job.plan, job.config.data.seq_len
    if row.peer:
        job.model_config.save_pretrained(folder)
        sizes = [seq_len, row.micro_batch, GLOBAL_BATCH, STEPS]
        stock = [PEERS / "stock.py", folder, *sizes]
        script = {"stock": stock, "liger": [*stock, "--liger"], "titan": [PEERS / "titan.py", *sizes]}[row.peer]
        lines = run("torch.distributed.run", "--standalone", *script).splitlines()
        figures = json.loads(next(line for line in reversed(lines) if line.startswith('{"tokens_per_s"')))
    else:
        (folder / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
        run(
            "launcher",
            "train",
            *overrides,
            f"data.path={folder}/text.txt",
            f"data.cache_dir={folder}/tokens",
            f"run.dir={folder}/run",
        )
        steps = read_metrics(folder / "run" / "metrics.jsonl")[WARM_UP_STEPS - 1 :]
        seconds = median(later["time"] - earlier["time"] for earlier, later in pairwise(steps))  # callbacks included
        figures = {"tokens_per_s": plan.tokens_per_step / seconds, "peak_memory_bytes": steps[-1]["peak_memory_bytes"]}
    peak = job.config.hardware.tflops.get(plan.working_format, 0) * 1e12
    return figures | {"mfu": figures["tokens_per_s"] * plan.shape.flops_per_token(seq_len) / peak if peak else None}


def cells(name, against, results):
    own, other = results[name], results.get(against)
    ratios = [f"{own[key] / other[key]:.2f}" for key in ("tokens_per_s", "peak_memory_bytes")] if other else ["", ""]
    mfu = "-" if own["mfu"] is None else f"{own['mfu']:.0%}"
    return [
        name,
        f"{own['tokens_per_s']:,.0f}",
        mfu,
        f"{own['peak_memory_bytes'] / 2**30:.1f}",
        against if other else "",
        *ratios,
    ]


def main(names):
    if unknown := set(names) - set(ROWS):
        sys.exit(f"No such row: {', '.join(unknown)}. Choose among: {', '.join(ROWS)}.")
    chosen, results = names or [name for name in ROWS if GPU or name not in ("liger", "titan")], {}
    for name in chosen:
        print(f"{name}...", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[name] = measure(ROWS[name], Path(folder))
            except (RuntimeError, ValueError) as error:
                print(f"{name} failed: {error}", file=sys.stderr)
    rows = [cells(name, ROWS[name].against, results) for name in results]
    rows += [cells("bf16", peer, results) for peer in ("liger", "titan") if {"bf16", peer} <= results.keys()]
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU, small models'}, torch {torch.__version__}")
    print(table([["row", "tokens/s", "MFU", "peak GiB", "against", "speed", "memory"], *rows]))
    if not (GPU or names):
        print(
            run(
                "torch.distributed.run", "--standalone", "--nproc-per-node=2", Path(__file__).with_name("loop_cost.py")
            ).splitlines()[-1]
        )
    sys.exit(len(results) < len(chosen))


if __name__ == "__main__":
    main(sys.argv[1:])
