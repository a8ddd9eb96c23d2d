"""Adds LoRA through `peft`, so that only the LoRA adapter and the new head train and are saved."""

from pathlib import Path

from safetensors.torch import load_file
from transformers import PreTrainedModel

from tilt_hf.errors import import_extra
from tilt_hf.storage import write_json
from tilt_hf.training.bodies.user_code import save_user_code

ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
HEAD = "head.json"
_RANK = 8
_HEAD_SETTINGS = ("id2label", "label2id", "data_labels", "pad_token_id")


def add_lora(
    model: PreTrainedModel, pretrained: PreTrainedModel, base: str, revision: str | None = None
) -> PreTrainedModel:
    """Add a LoRA adapter to each linear layer of `model` that `pretrained` also has.

    The other linear layers are new, so they are trained in full.
    """
    peft = import_extra("peft", "lora", "LoRA")
    loaded = {name for name, _ in pretrained.base_model.named_modules()}
    prefix = f"{model.base_model_prefix}."
    layers = {n: m for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")}
    pretrained_layers = [
        name for name in layers if name.startswith(prefix) and name.removeprefix(prefix) in loaded
    ]
    new_modules = {
        name.removeprefix(prefix).partition(".")[0] for name in layers.keys() - pretrained_layers
    }
    config = peft.LoraConfig(
        task_type="SEQ_CLS",
        revision=revision,
        r=_RANK,
        lora_alpha=2 * _RANK,
        target_modules=pretrained_layers,
        modules_to_save=sorted(new_modules),
        fan_in_fan_out=type(layers[pretrained_layers[0]]).__name__ == "Conv1D",
    )
    model.name_or_path = model.config.name_or_path = base
    model.add_adapter(config)
    config.base_model_name_or_path = base
    return model


def has_lora(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "peft_config", None))


def restore_lora(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    saved = load_file(folder / ADAPTER_WEIGHTS)
    tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
    import_extra("peft", "lora", "LoRA").set_peft_model_state_dict(model, tensors)
    return model


def save_model(model: PreTrainedModel, folder: Path) -> None:
    """Save a model with any user code that it needs. With LoRA, save only the adapter and head."""
    model.save_pretrained(folder)
    save_user_code(model, folder)
    if has_lora(model):
        write_json(folder / HEAD, {name: getattr(model.config, name) for name in _HEAD_SETTINGS})
