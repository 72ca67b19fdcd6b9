"""fp8 products in the blocks' linear layers, through torchao. Weights and gradients stay bf16."""

from types import MethodType

from torch import nn

from launcher.plan.shape import FP8_MULTIPLE
from launcher.precision.roles import Modules, find_blocks, is_inside


def find_fp8_layers(model: nn.Module) -> Modules:
    """Those that fp8 kernels can take. A router is left out, since a rounding there changes the expert."""
    return {
        name: module
        for block_name, block in find_blocks(model).items()
        for name, module in block.named_modules(prefix=block_name)
        if (type(module) is nn.Linear or type(module).__module__.startswith("torchao."))
        and module.in_features % FP8_MULTIPLE == module.out_features % FP8_MULTIPLE == 0
        and name.rpartition(".")[2] not in ("gate", "router")
    }


def use_fp8(model: nn.Module, fp32: Modules, emulate: bool) -> None:
    """Swaps the layers once, since DeepSpeed hooks them. Those within `fp32` get the plain product back."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if plain := {name for name, layer in find_fp8_layers(model).items() if type(layer) is nn.Linear}:
        config = Float8LinearConfig(emulate=emulate)
        convert_to_float8_training(model, module_filter_fn=lambda _, name: name in plain, config=config)
    for name, layer in find_fp8_layers(model).items():
        if any(name == other or is_inside(name, other) for other in fp32):
            layer.forward = MethodType(nn.Linear.forward, layer)  # a bound method lets blocks share a graph
