import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from launcher.model import head
from launcher.model.head import fp32_logits_of, fused_head_loss
from tests.model.tiny import distance

pytestmark = pytest.mark.usefixtures("uncompiled")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands(tokens, vocab, dtype, device="cpu", size=1.0):
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, tokens, 16), torch.randn(vocab, 16) * size
    return [tensor.to(device, dtype).requires_grad_() for tensor in (hidden, weight)]


def exact(hidden, weight, labels, scale):
    hidden, weight = (tensor.detach().double().requires_grad_() for tensor in (hidden, weight))
    loss = cross_entropy(hidden[0] @ weight.T, labels[0], reduction="sum")
    return loss, *torch.autograd.grad(loss * scale, (hidden, weight))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    labels=st.lists(st.sampled_from([-100, 0, 3, 10]), min_size=1, max_size=20),
    chunk=st.integers(1, 24),
    announced=st.sampled_from([0.0, 0.25, 3.0]),
)
def test_any_chunks_and_labels_give_plain_cross_entropy(labels, chunk, announced):
    """The gradient is right even if the scale that was announced is not the one that comes."""
    hidden, weight = operands(len(labels), 11, torch.float32)
    labels = torch.tensor([labels])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "head_chunk_tokens", lambda vocab: chunk)
        loss = fused_head_loss(hidden, weight, labels, announced, True)
    found = loss, *torch.autograd.grad(loss * 0.25, (hidden, weight))
    torch.testing.assert_close(found, exact(hidden, weight, labels, 0.25), check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_16_bit_operands_give_fp32_logits_and_chunks_are_summed_in_fp32(monkeypatch, device):
    monkeypatch.setattr(head, "head_chunk_tokens", lambda vocab: 2)
    hidden, weight = operands(512, 64, torch.float16, device, size=8)
    labels = torch.randint(64, (1, 512), device=device)
    loss = fused_head_loss(hidden, weight, labels, 1.0, True)
    loss.backward()
    expected, hidden_grad, weight_grad = exact(hidden, weight, labels, 1.0)
    assert distance(loss, expected) < 1e-6
    assert max(distance(hidden.grad, hidden_grad), distance(weight.grad, weight_grad)) < 4e-4  # two roundings


def test_under_fp16_rare_tokens_keep_their_gradient():
    hidden, weight = operands(8, 64, torch.float16, size=0.1)
    with torch.no_grad():
        hidden[..., 0], weight[32:, 0] = 1, -16  # each of these has a probability near 3e-9
    labels, scale = torch.randint(32, (1, 8)), 2.0**16 / 8

    def rare_rows(announced):
        return torch.autograd.grad(fused_head_loss(hidden, weight, labels, announced, True) * scale, weight)[0][32:]

    assert distance(rare_rows(scale), exact(hidden, weight, labels, scale)[2][32:]) < 1e-2
    assert not rare_rows(1.0).any()  # rounding first and scaling afterwards loses them all


def test_too_large_a_scale_shows_as_an_overflow():
    hidden, weight = operands(8, 64, torch.float16)
    loss = fused_head_loss(hidden, weight, torch.randint(64, (1, 8)), 2.0**20, True)
    (loss * 2.0**20).backward()
    assert loss.isfinite() and not weight.grad.isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
def test_an_unfused_head_gives_fp32_logits_and_their_gradients(device):
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 64).to(device, torch.float16)
    hidden, upstream = operands(8, 64, torch.float16, device)[0], torch.randn(1, 8, 64, device=device)
    logits = fp32_logits_of(layer, hidden)
    expected = hidden.double() @ layer.weight.double().T + layer.bias.double()
    assert distance(logits, expected) < 1e-6
    leaves = (hidden, layer.weight, layer.bias)
    pairs = zip(
        torch.autograd.grad(logits, leaves, upstream), torch.autograd.grad(expected, leaves, upstream), strict=True
    )
    assert max(distance(*pair) for pair in pairs) < 1e-3
