"""Adds LoRA layers to a model through peft, merges them into it, and names their weights for diffusers' loader."""

import re
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from schemas.config.stage import StageConfig
from schemas.errors import UsageError, suggest

# The projections of attention in diffusers' models, and in the built-in transformer.
_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj", "to_qkv", "text_to_kv", "to_out")


def has_lora_weights(names: Iterable[str]) -> bool:
    return any(".lora_A." in name for name in names)


def add_lora(model: nn.Module, stage: StageConfig) -> None:
    """Freezes the model, and gives its target layers trainable additions that begin at zero."""
    import peft  # it takes seconds to import

    assert stage.lora is not None
    rank = stage.lora.rank
    settings = peft.LoraConfig(r=rank, lora_alpha=stage.lora.alpha or rank, target_modules=_targets(model, stage))
    peft.inject_adapter_in_model(settings, model.requires_grad_(False))


def _targets(model: nn.Module, stage: StageConfig) -> list[str]:
    """Returns the layers' whole names. A model without attention layers that we know gets LoRA on all of its own."""
    assert stage.lora is not None
    key = f"stages.{stage.name}.lora"
    layers = [name for name, module in model.named_modules() if name and _takes_lora(module)]

    def ending_in(ends: Iterable[str]) -> list[str]:
        return [name for name in layers if f".{name}".endswith(tuple(f".{end}" for end in ends))]

    if not layers:
        raise UsageError(f"{key}: the model holds no linear or convolutional layer to adapt. Remove it.")
    for target in stage.lora.targets:
        if not ending_in([target]):
            ends = sorted({re.sub(r".*\.(?=\D)", "", name) for name in layers})
            raise UsageError(
                f"{key}.targets: no linear or convolutional layer is named '{target}'. {suggest(target, ends)}"
            )
    return ending_in(stage.lora.targets or _ATTENTION) or layers


def _takes_lora(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.groups == 1
    # torch's own attention reads the weights of such a layer, and never calls it.
    return isinstance(module, nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)


def merge_lora(model: nn.Module) -> None:
    """Adds the LoRA weights to the layers' own, and leaves the model as it was built."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config


def lora_file_weights(weights: dict[str, Tensor], stage: StageConfig) -> dict[str, Tensor]:
    """Returns what `load_lora_weights` reads. Alpha is multiplied into the weights, so that no loader can miss it."""
    assert stage.lora is not None
    scale = (stage.lora.alpha or stage.lora.rank) / stage.lora.rank
    return {
        f"unet.{name.replace('.default.weight', '.weight')}": tensor * scale if ".lora_B." in name else tensor
        for name, tensor in weights.items()
        if ".lora_A." in name or ".lora_B." in name
    }
