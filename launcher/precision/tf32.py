"""Runs part of a model with TF32 off, in both passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.precision.casting import map_floats


@torch.compiler.assume_constant_result  # a compiled graph is guarded on this flag anyway
def tf32_is_on() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def set_tf32(on: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = on
    torch.backends.cudnn.allow_tf32 = on


@contextmanager
def tf32_off() -> Iterator[None]:
    was_on = tf32_is_on()
    if was_on:
        set_tf32(False)
    try:
        yield
    finally:
        if was_on:
            set_tf32(True)


class _SwitchInBackward(torch.autograd.Function):
    """Passes `value` on, and sets the TF32 flag when its gradient comes back. `earlier` gets its turn later."""

    @staticmethod
    def forward(ctx: Any, on: bool, value: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
        ctx.on = on
        return value.clone()  # a view could not be changed in place by what follows

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        set_tf32(ctx.on)
        return None, grad, None


@torch.compiler.disable  # a graph has one setting of the flag
def call_without_tf32(function: Callable[[], Any], device: torch.device) -> Any:
    """Autograd runs a device's nodes newest first, so a switch on either side encloses the function's own."""
    anchor = torch.zeros((), device=device, requires_grad=True)
    entry = _SwitchInBackward.apply(True, anchor, anchor)
    with tf32_off():
        output = function()
    return map_floats(lambda t: _SwitchInBackward.apply(False, t, entry) if t.requires_grad else t, output)
