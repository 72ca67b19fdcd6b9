"""Whole runs on real DeepSpeed ranks against a plain PyTorch loop."""

import json

import pytest

from tests.support.reference import check_against_reference
from tests.support.runs import ALL_ROLES, QUICK, SENSITIVE, new_run, train


def train_and_check(folder):
    rows = train(folder)
    assert not any(row["skipped"] for row in rows)
    check_against_reference(folder, rows)
    return rows


def observed(folder):
    report = json.loads(folder.precision_path.read_text())
    assert {report[part] for part in ("masters", "optimizer_state", "accumulation", "reduction")} == {"fp32"}
    return {group["name"]: (group["compute"], group["storage"]) for group in report["groups"]}


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_every_recipe_on_every_stage(tmp_path, precision, zero):
    folder = new_run(tmp_path, *SENSITIVE, f"precision={precision}", f"parallel.zero={zero}", "train.micro_batch=2")
    norms = [row["grad_norm"] for row in train_and_check(folder)]
    assert min(norms) < 1.5 < max(norms), "both clipped and unclipped steps must be covered"
    working, groups = precision.replace("tf32", "fp32"), observed(folder)
    assert groups["norm"] == groups["head"] == ("fp32", working)
    assert groups["embedding"] == groups["other"] == (working, working)


@pytest.mark.parametrize(
    ("precision", "zero", "offload"),
    [("bf16", 1, "optimizer"), ("fp16", 2, "optimizer"), ("fp32", 2, "optimizer"), ("bf16", 3, "optimizer"),
     ("fp16", 3, "all")],
)  # fmt: skip
def test_offload(tmp_path, precision, zero, offload):
    layout = [f"precision={precision}", f"parallel.zero={zero}", f"parallel.offload={offload}"]
    train_and_check(new_run(tmp_path, *SENSITIVE, *layout, "train.micro_batch=2"))


@pytest.mark.parametrize(("ranks", "micro_batch", "zero"), [(1, 12, 1), (1, 4, 3), (2, 6, 2), (3, 1, 1), (3, 2, 3)])
def test_the_split_of_the_batch_does_not_matter(tmp_path, ranks, micro_batch, zero):
    split = [f"cluster.gpus_per_node={ranks}", f"train.micro_batch={micro_batch}", f"parallel.zero={zero}"]
    train_and_check(new_run(tmp_path, *SENSITIVE, "precision=fp32", *split))


@pytest.mark.parametrize(("precision", "zero"), [("fp16", 1), ("bf16", 2), ("fp16", 3)])
def test_every_fp32_role_with_recomputation(tmp_path, precision, zero):
    layout = [f"precision={precision}", f"parallel.zero={zero}", "parallel.recompute=true", "model.attention=eager"]
    folder = new_run(tmp_path, *SENSITIVE, *layout, ALL_ROLES, "train.micro_batch=3")
    train_and_check(folder)
    groups = observed(folder)
    assert groups.pop("other") == (precision, precision)
    assert {compute for compute, _ in groups.values()} == {"fp32"}
    assert groups["embedding"] == groups["*.1.mlp"] == ("fp32", precision)


@pytest.mark.parametrize("tied", [False, True])
def test_fp32_storage(tmp_path, tied):
    layout = ["precision=bf16", "precision.fp32_storage=true", f"model.config.tie_word_embeddings={tied}"]
    folder = new_run(tmp_path, *SENSITIVE, *layout, "train.micro_batch=3")
    train_and_check(folder)
    groups = observed(folder)
    assert groups["norm"] == groups["head"] == ("fp32", "fp32")
    assert groups["embedding"][1] == ("fp32" if tied else "bf16")
    assert groups["other"] == ("bf16", "bf16")


FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "gpt_neox": {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2},
    "gemma2": {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"num_key_value_heads": 1, "head_dim": 16, "final_logit_softcapping": 0.5},
}


@pytest.mark.parametrize(
    ("family", "precision", "zero"), [("gpt2", "bf16", 3), ("gpt_neox", "fp16", 2), ("gemma2", "fp32", 3)]
)
def test_other_families_from_a_lone_config(tmp_path, family, precision, zero):
    source = tmp_path / "config.json"
    source.write_text(json.dumps({"model_type": family, "vocab_size": 260, **FAMILIES[family]}))
    layout = [f"model.source={source}", f"precision={precision}", f"parallel.zero={zero}", "train.micro_batch=3"]
    train_and_check(new_run(tmp_path / "run", *SENSITIVE, *layout, base=QUICK))
