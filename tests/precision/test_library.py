"""`fp32` and `keep_in_fp32` on models that are not from transformers."""

import pickle
import re
import subprocess
import sys
from collections import OrderedDict, defaultdict, namedtuple
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput

from launcher.errors import Refusal
from launcher.precision import fp32, keep_in_fp32
from tests.model.tiny import ROLES, distance, gradients

Pair = namedtuple("Pair", "value count")


class SquareNorm(nn.Module):
    """As often written by hand: in fp16 the squares overflow from 256 on."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, width))

    def forward(self, x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt() * self.weight


@fp32
class SafeNorm(SquareNorm):
    pass


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(20, 16)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(2)
        )
        self.norm = SquareNorm(16)
        self.out = nn.Linear(16, 20, bias=False)
        self.out.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.out(self.norm(x))


IDS = torch.arange(12).view(2, 6)


def large(dtype=torch.float16):
    return (torch.randn(4, 16, generator=torch.Generator().manual_seed(0)) * 1000).to(dtype)


def loss(model):
    return nn.functional.cross_entropy(model(IDS).float().mT, IDS.flip(1))


def test_it_returns_what_each_role_and_glob_named():
    assert keep_in_fp32(Language(), [*ROLES.split(","), "*.1.linear?"]) == {
        "norm": ["blocks.0.norm1", "blocks.0.norm2", "blocks.1.norm1", "blocks.1.norm2", "norm"],
        "embedding": ["tokens"],
        "head": ["out"],
        "attention": ["blocks.0.self_attn", "blocks.1.self_attn"],
        "residual": ["blocks.0", "blocks.1"],
        "*.1.linear?": ["blocks.1.linear1", "blocks.1.linear2"],
    }


@pytest.mark.parametrize(
    "layers", [*ROLES.split(","), ROLES, "blocks.0", "blocks", "*.linear1", "residual,*.linear2", "*"]
)
@pytest.mark.parametrize("cast_first", [True, False])
def test_names_ties_and_types_stay_and_the_gradients_are_right(layers, cast_first):
    model = Language().half() if cast_first else Language()
    before = model.state_dict(keep_vars=True)
    keep_in_fp32(model, layers.split(","), dtype=None if cast_first else torch.float16)
    model.half()
    exact = Language().half().double()
    assert distance(gradients(model, loss(model)), gradients(exact, loss(exact))) < 3e-3
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert model.out.weight is model.tokens.weight
    assert {(weight.dtype, weight.grad.dtype) for weight in model.parameters()} == {(torch.float16, torch.float16)}


def test_an_fp32_model_gives_the_same_bits():
    model = Language()
    keep_in_fp32(model, ROLES.split(","))
    assert torch.equal(model(IDS), Language()(IDS))


def test_norm_rescues_a_hand_written_norm():
    model, expected = nn.Sequential(SquareNorm(16)).half(), SquareNorm(16).half().double()(large().double())
    assert not model(large()).any()
    keep_in_fp32(model, "norm")
    assert torch.equal(model(large()), expected.half())


@pytest.mark.parametrize(
    "through", [lambda layer, x: layer(x), lambda layer, x: checkpoint(layer, x, use_reentrant=False)]
)
def test_the_decorator_rescues_it_too_and_leaves_its_base_class_alone(through):
    layer, exact = SafeNorm(16).half(), SquareNorm(16).half().double()
    found, expected = through(layer, large()), exact(large().double())
    assert found.dtype == torch.float16 and torch.equal(found, expected.half())
    assert distance(gradients(layer, found.sum()), gradients(exact, expected.sum())) < 1e-3
    assert not SquareNorm(16).half()(large()).any()


def test_the_decorator_compiles_as_one_graph():
    layer = SafeNorm(16).half()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(large()), layer(large()))


@pytest.mark.parametrize("wrong", [nn.LayerNorm(4), lambda x: x, dict])
def test_the_decorator_takes_only_a_module_class(wrong):
    with pytest.raises(TypeError, match="keep_in_fp32"):
        fp32(wrong)


def test_autocast_is_off_inside():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16)), large(torch.float32)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert distance(model(x), expected) > 1e-3
        keep_in_fp32(model, "0")
        assert torch.equal(model(x), expected)


def test_neighbouring_fp32_layers_hand_on_fp32():
    model = nn.Sequential(nn.Linear(1, 1, False), nn.ReLU(), nn.Linear(1, 1, False), nn.Linear(1, 1, False)).half()
    for layer, value in ((0, 1024), (2, 1 / 1024), (3, 1)):
        nn.init.constant_(model[layer].weight, value)
    x = torch.full((1, 1), 1000.0).half()
    assert model(x).isinf()
    keep_in_fp32(model, ["0", "2"])
    assert torch.equal(model(x), x)


def test_nested_arguments_and_results_keep_their_form():
    seen = {}

    @fp32
    class Nested(nn.Module):
        def forward(self, pair, *, table):
            seen.update(value=pair.value.dtype, count=pair.count.dtype, first=table[0][0].dtype, wide=table[1].dtype)
            return {0: pair, "list": table[0], "text": "kept"}

    half = torch.ones(1).half()
    result = Nested()(Pair(half, torch.ones(1).long()), table={0: [half], 1: half.double()})
    assert seen == {"value": torch.float32, "count": torch.int64, "first": torch.float32, "wide": torch.float64}
    assert (result[0].value.dtype, result["list"][0].dtype, result["text"]) == (torch.float16, torch.float16, "kept")


@pytest.mark.parametrize("kind", [OrderedDict, BaseModelOutput, lambda **items: defaultdict(list, items)])
def test_a_mapping_keeps_its_class(kind):
    @fp32
    class Mapped(nn.Module):
        def forward(self, x):
            return kind(last_hidden_state=x)

    found, expected = Mapped()(large()), kind(last_hidden_state=large())
    assert type(found) is type(expected) and found["last_hidden_state"].dtype == torch.float16


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(16, 8),
        lambda: nn.Conv1d(4, 4, 3),
        lambda: nn.BatchNorm1d(16),
        lambda: weight_norm(nn.Conv1d(4, 4, 3)),
    ],
)
def test_any_layer_gives_its_fp32_result_and_state_rounded_once(make):
    torch.manual_seed(0)
    model = nn.Sequential(make()).bfloat16()
    exact, x = nn.Sequential(make()), large(torch.bfloat16) / 1000
    exact.load_state_dict(model.state_dict())
    keep_in_fp32(model, "0")
    for _ in range(2):
        found, expected = model(x)[0], exact(x.float())[0]
        assert found.dtype == torch.bfloat16 and torch.equal(found, expected.bfloat16())
    torch.testing.assert_close(model.state_dict(), exact.bfloat16().state_dict())
    assert gradients(model, found.float().square().sum()).any()


def test_an_error_inside_leaves_the_weights_in_place():
    model = nn.Sequential(nn.Linear(4, 4)).half()
    weight = model[0].weight
    keep_in_fp32(model, "0")
    with pytest.raises(RuntimeError, match="shapes"):
        model(large())
    assert model[0].weight is weight


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_fp32_layers_and_uses_its_own_weights(copy):
    model = nn.Sequential(SquareNorm(16)).half()
    keep_in_fp32(model, "norm")
    twin = copy(model)
    twin[0].weight.data *= 2
    assert model(large()).any() and torch.equal(twin(large()), 2 * model(large()))


def test_a_second_call_replaces_the_first_and_a_refused_one_changes_nothing():
    model = nn.Sequential(SquareNorm(16)).half()
    keep_in_fp32(model, "norm")
    keep_in_fp32(model, "norm")
    with pytest.raises(Refusal):
        keep_in_fp32(model, "nothing")
    assert model(large()).any()
    keep_in_fp32(model, [])
    assert not model(large()).any() and "forward" not in vars(model[0])


def test_someone_elses_patch_survives():
    model = nn.Sequential(nn.Linear(16, 16)).half()
    model[0].forward = torch.neg
    for layers in (["0"], []):
        keep_in_fp32(model, layers)
        assert torch.equal(model(large()), -large())


@pytest.mark.parametrize(
    ("layer", "offered"),
    [("*.linaer1", "*.linear1"), ("self_attn", "blocks.0.self_attn"), ("embeding", "embedding"), ("HEAD", "head")],
)
def test_a_glob_that_matches_nothing_is_refused_with_the_nearest_names(layer, offered):
    with pytest.raises(Refusal, match="matches no module") as refusal:
        keep_in_fp32(Language(), [layer])
    assert offered in str(refusal.value).partition("Nearest")[2]


def test_a_role_that_the_model_lacks_is_refused():
    with pytest.raises(Refusal, match="no `attention` layer"):
        keep_in_fp32(nn.Sequential(nn.Linear(4, 4)), "attention")


def test_the_library_imports_no_trainer():
    code = "import sys, launcher.precision; print({'deepspeed', 'transformers', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "precision.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
