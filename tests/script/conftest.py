import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.cli.conftest import halfstep, launched  # noqa: F401


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    path = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).bfloat16().float().save_pretrained(path)
    return path
