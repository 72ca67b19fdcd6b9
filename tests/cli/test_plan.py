import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from launcher.run_folder import RunFolder


def test_a_cluster_is_planned_without_gpus_or_data(halfstep, tmp_path):
    arguments = "recipe=gpt3-125m hardware=h100-80g cluster.nodes=2 data.path=missing data.tokenizer=no/such"
    plan = halfstep("plan", *arguments.split(), "--json").json
    assert (plan["world_size"], plan["fits"]) == (16, True)
    assert plan["deepspeed"]["zero_optimization"]["stage"] == plan["zero"]
    assert list(tmp_path.iterdir()) == []


def test_a_job_that_does_not_fit_is_printed_and_refused(halfstep, tmp_path):
    too_large = ["hardware=v100-32g", "hardware.memory_gib=0.001", "cluster.gpus_per_node=1"]
    result = halfstep("plan", *too_large, "--json", "--out", "out")
    assert (result.status, json.loads(result.out)["fits"]) == (2, False)
    assert halfstep("train", *too_large).refusal == result.err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []


def test_an_uneven_batch_is_refused_with_the_nearest_ones(halfstep):
    arguments = ["train.global_batch=256", "train.micro_batch=2", "cluster.gpus_per_node=7"]
    assert "252 or 266" in halfstep("plan", *arguments, "--json").refusal


def test_a_model_saved_in_bf16_warns_under_fp16(halfstep):
    config = LlamaConfig(
        vocab_size=300, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained("saved")
    assert "saved in bf16" in halfstep("plan", "model.source=saved", "precision=fp16").out
    assert "saved in bf16" in halfstep("plan", "model.source=saved", "precision=fp16", "--json").err
    assert "saved in bf16" not in halfstep("plan", "model.source=saved", "precision=bf16").out


def test_out_writes_the_files_that_a_run_may_then_replace(halfstep, launched, tmp_path):
    plan = halfstep("plan", "precision=bf16", "--out", "out", "--json").json
    folder = RunFolder(tmp_path / "out")
    assert folder.read_plan() == plan
    assert json.loads(folder.deepspeed_path.read_text()) == plan["deepspeed"]
    assert str(folder.deepspeed_path) in folder.accelerate_path.read_text()
    assert (folder.read_config().parallel.zero, folder.read_overrides()[1].parallel.zero) == (plan["zero"], "auto")
    assert "holds a plan" in halfstep("resume", "out").refusal
    assert halfstep("train", "run.dir=out").status == 0
    assert "--out: " in halfstep("plan", "--out", "out").refusal
