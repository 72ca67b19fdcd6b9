"""`deepspeed.initialize`, which every kind of script ends up calling."""

import copy
import logging
import os
from functools import wraps
from inspect import signature
from typing import Any

import deepspeed
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

from launcher.engine.shim.layers import prepare_layers
from launcher.engine.shim.recipe import Shim, before
from launcher.errors import RunFailure
from launcher.precision.casting import DTYPES
from launcher.precision.tf32 import set_tf32

log = logging.getLogger(__name__)

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_NEEDS_WHOLE_TENSORS = ("adafactor", "lamb", "lars", "shampoo")


def patch_deepspeed(shim: Shim) -> None:
    real = deepspeed.initialize

    @wraps(real)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        call = signature(real).bind(*args, **kwargs).arguments
        settings = shim.lay_over(_take_config(call))
        trains = call.get("optimizer") is not None or "optimizer" in settings
        _complete(shim, settings, trains, has_loader=call.get("training_data") is not None)
        set_tf32(shim.precision == "tf32")
        layers = prepare_layers(call["model"], shim.config.precision, trains)
        result = real(**call, config=settings)
        if trains:
            shim.engine = result[0]
            _report(shim, layers)
            if shim.precision == "fp16":
                _scale_after_the_step(shim.engine.optimizer)
        return result

    deepspeed.initialize = initialize

    @before(deepspeed.zero.Init, "__init__")
    def shard_as_the_recipe_says(call: dict[str, Any]) -> None:
        settings = shim.lay_over(load_ds_config(call["config"] or call["config_dict_or_path"] or {}))
        if not isinstance(settings.get("train_batch_size"), int):
            settings.setdefault(_MICRO_BATCH, 1)  # its parser wants one
        call.update(config=None, config_dict_or_path=settings, dtype=None)
        call["enabled"] = call["enabled"] and shim.config.parallel.zero == 3


def _take_config(call: dict[str, Any]) -> dict[str, Any]:
    """The script's own, from any of the three places where it can be."""
    given = [call.pop("config", None), call.pop("config_params", None)]
    if named := getattr(call.get("args"), "deepspeed_config", None):
        call["args"] = copy.copy(call["args"])
        call["args"].deepspeed_config = None
    own: Any = next(filter(None, [*given, named]), {})
    return load_ds_config(os.fspath(own) if isinstance(own, os.PathLike) else own)


def _complete(shim: Shim, settings: dict[str, Any], trains: bool, has_loader: bool) -> None:
    if not any(settings.get(key, "auto") != "auto" for key in ("train_batch_size", _MICRO_BATCH)):
        if has_loader:
            raise RunFailure("The script gives DeepSpeed data, but no batch size. Pass it its own DeepSpeed config.")
        settings[_MICRO_BATCH] = 1  # the script cuts its own batches, and DeepSpeed only counts samples by it
    if settings["gradient_clipping"] == "auto":
        settings["gradient_clipping"] = shim.config.optimizer.clip
    if not trains and shim.config.parallel.zero != 3:  # such as a teacher model, with no optimizer to shard
        settings["zero_optimization"] = {"stage": 0}
        del settings["data_types"]["grad_accum_dtype"]
    optimizer = settings.get("optimizer", {})
    if shim.config.hardware.device == "cpu" and str(optimizer.get("type")).lower() in ("adam", "adamw"):
        # DeepSpeed's own Adam would take minutes to build. Its default decay is not torch's.
        optimizer["params"] = {"torch_adam": True, "weight_decay": 0.0} | optimizer.get("params", {})


def _report(shim: Shim, layers: dict[str, list[str]]) -> None:
    """From the built engine, not from its config."""
    engine, names = shim.engine, {dtype: name for name, dtype in DTYPES.items() if name in ("fp32", "fp16", "bf16")}
    optimizer = engine.optimizer.optimizer
    # ZeRO-3 hands its masters to the optimizer only for the length of a step.
    masters = getattr(engine.optimizer, "fp32_partitioned_groups_flat", None) or [
        master for group in optimizer.param_groups for master in group["params"]
    ]
    types = {
        "weights": [weight.dtype for weight in engine.module.parameters() if weight.requires_grad],
        "masters": [master.dtype for master in masters],
        "accumulation": [engine.get_data_types()[1]],
        "reduction": [engine.communication_data_type],
    }
    seen = {part: "+".join(sorted({names[dtype] for dtype in found})) for part, found in types.items()}
    zero, ranks, clip = int(engine.zero_optimization_stage()), engine.world_size, engine.gradient_clipping()
    if engine.global_rank == 0:
        record = {"recipe": shim.precision, "zero": zero, "world_size": ranks, **seen, "fp32_layers": layers}
        shim.folder.write_json(shim.folder.precision_path, record)
    log.info(
        f"In force, as seen on the built engine: ZeRO-{zero} on {ranks} ranks, "
        f"{', '.join(f'{part} {dtype}' for part, dtype in seen.items())}, FP32 layers: {', '.join(layers) or 'none'}\n"
        f"From the script: {type(optimizer).__name__}, micro-batch {engine.train_micro_batch_size_per_gpu()} x "
        f"{engine.gradient_accumulation_steps()} accumulated, " + (f"clipped at {clip}" if clip else "not clipped")
    )
    if shim.config.optimizer.clip not in (clip, type(shim.config.optimizer).clip):
        shim.warn(f"optimizer.clip does nothing, since the script sets its own clipping, {clip}.")
    if any(word in type(optimizer).__name__.lower() for word in _NEEDS_WHOLE_TENSORS):
        shim.warn(f"ZeRO gives {type(optimizer).__name__} flat shards, not whole tensors, which changes its update.")


def _scale_after_the_step(optimizer: Any) -> None:
    """DeepSpeed raises the loss scale before it unscales, which halves that step's gradient. No setting helps."""
    step, update_scale = optimizer.step, optimizer._update_scale
    overflows: list[bool] = []
    optimizer._update_scale = overflows.append

    def step_then_scale(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        while overflows:
            update_scale(overflows.pop())
        return result

    optimizer.step = step_then_scale
