"""Accelerate and Trainer: they are told to use DeepSpeed, whatever the script asks of them."""

import os
from collections import Counter
from functools import wraps
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.utils import DeepSpeedOptimizerWrapper, HfDeepSpeedConfig
from transformers import TrainingArguments

from launcher.engine.shim.recipe import Shim, before
from launcher.errors import RunFailure


def patch_accelerate(shim: Shim) -> None:
    mixed = shim.precision if shim.precision in ("fp16", "bf16") else "no"
    os.environ.pop("ACCELERATE_USE_CPU", None)
    os.environ.update(
        ACCELERATE_USE_DEEPSPEED="true",
        ACCELERATE_DEEPSPEED_CONFIG_FILE=str(shim.folder.deepspeed_path),
        ACCELERATE_MIXED_PRECISION=mixed,
    )

    @before(PartialState, "__init__")
    def see_every_rank(call: dict[str, Any]) -> None:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # TrainingArguments deletes it
        call["cpu"] = False  # true would drop DeepSpeed
        if shim.config.hardware.device == "cpu":
            call["kwargs"]["backend"] = "gloo"  # with none, every rank takes itself for the only one

    @before(Accelerator, "__init__")
    def take_the_precision(call: dict[str, Any]) -> None:
        if call["mixed_precision"] not in (None, mixed):
            shim.replaced("mixed_precision", call["mixed_precision"])
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        call.update(cpu=False, mixed_precision=mixed)

    read_config = HfDeepSpeedConfig.__init__

    @wraps(read_config)
    def read_with_recipe(self: Any, *args: Any, **kwargs: Any) -> None:
        read_config(self, *args, **kwargs)
        self.config = shim.lay_over(self.config)
        self.set_stage_and_offload()

    HfDeepSpeedConfig.__init__ = read_with_recipe

    @before(Accelerator, "prepare")
    def fill_in(call: dict[str, Any]) -> None:
        """What a Trainer would have filled in by now."""
        settings = call["self"].deepspeed_plugin.deepspeed_config
        if settings.get("gradient_clipping") == "auto":
            settings["gradient_clipping"] = shim.config.optimizer.clip
        sizes = [item.batch_size for item in call["args"] if hasattr(item, "batch_size")]
        if settings.get("train_micro_batch_size_per_gpu") == "auto" and not (sizes and all(sizes)):
            settings["train_micro_batch_size_per_gpu"] = 1  # DeepSpeed only counts samples by it

    _check_the_loop()


def _check_the_loop() -> None:
    """Under DeepSpeed `backward` clips and steps, and the script's own calls for that do nothing."""
    updates: Counter[Any] = Counter()

    @before(Accelerator, "backward")
    def count(call: dict[str, Any]) -> None:
        accelerator = call["self"]
        if accelerator.sync_gradients and accelerator.deepspeed_engine_wrapped:
            updates[accelerator.deepspeed_engine_wrapped.engine.optimizer] += 1

    @before(DeepSpeedOptimizerWrapper, "step")
    def check_accumulation(call: dict[str, Any]) -> None:
        if (taken := updates.pop(call["self"].optimizer, 0)) > 1:
            raise RunFailure(
                f"The script called backward {taken} times before optimizer.step(), and DeepSpeed updated the weights "
                f"each time. Use Accelerator(gradient_accumulation_steps={taken}) and `with accelerator.accumulate`."
            )

    @before(Accelerator, "clip_grad_norm_")
    def check_clipping(call: dict[str, Any]) -> None:
        wrapped, asked = call["self"].deepspeed_engine_wrapped, call["max_norm"]
        if wrapped and asked not in (clip := wrapped.engine.gradient_clipping(), float("inf")):
            raise RunFailure(
                f"The script clips at {asked}, but DeepSpeed has already clipped at {clip}, inside backward. "
                f"Add optimizer.clip={asked}, or set gradient_clipping if the script has a DeepSpeed config."
            )


def patch_trainer(shim: Shim) -> None:
    @before(TrainingArguments, "__post_init__")
    def take_the_precision(call: dict[str, Any]) -> None:
        arguments = call["self"]
        for name in ("fp16", "bf16", "tf32"):
            if getattr(arguments, name) and name != shim.precision:
                shim.replaced(name, True)
        arguments.fp16, arguments.bf16, arguments.tf32 = shim.precision == "fp16", shim.precision == "bf16", None
        arguments.fp16_full_eval &= arguments.fp16
        arguments.bf16_full_eval &= arguments.bf16
        arguments.use_cpu = shim.config.hardware.device == "cpu"  # or else it refuses bf16 there
