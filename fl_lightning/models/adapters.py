"""LoRA (Hu et al. 2021): small trained matrices beside a pretrained model's frozen ones, put there by PEFT."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fl_lightning.errors import UserError
from fl_lightning.models.extractor import digest_of_weights


def add_adapters(name: str, model: nn.Module, lora: Mapping[str, Any]) -> None:
    """Freezes the model, and adds the adapters that `lora`, the config's `model.lora`, asks for."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D
    except ImportError as error:
        raise UserError(f"model.lora needs an extra: pip install -e '.[hf]' in the checkout ({error})") from error

    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    config = LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"] or lora["rank"],
        target_modules=lora["targets"] or _usual_targets(model, layers),
        # GPT-2's layers store their weights transposed.
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        names = ", ".join(sorted({path.rpartition(".")[2] for path in layers})) or "it has none"
        raise UserError(f"model.lora.targets must name linear layers of model {name}: {names}") from error


def _usual_targets(model: Any, layers: Mapping[str, nn.Module]) -> list[str]:
    """PEFT's choice of attention layers for a family that it knows, and else every linear layer but the last."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as BY_FAMILY

    family = getattr(getattr(model, "config", None), "model_type", None)
    head = model.get_output_embeddings() if family else None
    usual = [target for target in BY_FAMILY.get(str(family), ()) if any(path.endswith(target) for path in layers)]
    return usual or [path for path, layer in layers.items() if layer is not head]


def base_weights(module: nn.Module) -> dict[str, Tensor]:
    """The pretrained weights of a module with adapters, by each of their names. They are neither sent nor stored."""
    named = module.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if not parameter.requires_grad}


def base_digest(module: nn.Module) -> str:
    """Adapters mean nothing on other weights than those that they were trained beside."""
    return digest_of_weights(base_weights(module).values())
