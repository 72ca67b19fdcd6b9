import pytest
import torch

from launcher.model.build import build_skeleton
from launcher.model.random_weights import random_weights
from tests.model.tiny import FAMILIES, stock_model, tiny_config


def drawn(config, seed=0):
    return dict(random_weights(build_skeleton(config), seed, torch.device("cpu")))


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_drawn_as_transformers_draws_them(family):
    config = tiny_config(family, hidden_size=128)
    found = drawn(config)
    for name, expected in stock_model(config).named_parameters():
        if expected.unique().numel() <= 4:
            assert torch.equal(found[name], expected), name
        else:
            error = 5 * expected.std().item() / expected.numel() ** 0.5
            assert abs(found[name].mean() - expected.mean()) < 1.5 * error, name
            assert abs(found[name].std() - expected.std()) < error, name


def test_the_seed_alone_decides_and_no_two_matrices_are_alike():
    config = tiny_config("llama")
    first, again, other = drawn(config), drawn(config), drawn(config, seed=1)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    starts = [tuple(tensor[0, :4].tolist()) for tensor in (*first.values(), *other.values()) if tensor.dim() == 2]
    assert len(set(starts)) == len(starts)
