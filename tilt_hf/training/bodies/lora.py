"""LoRA, through `peft`: only an adapter and the new head train, and only they are saved."""

from pathlib import Path

from safetensors.torch import load_file
from transformers import PreTrainedModel

from tilt_hf.errors import import_extra
from tilt_hf.storage import write_json
from tilt_hf.training.bodies.user_code import save_user_code

ADAPTER, ADAPTER_WEIGHTS, HEAD = "adapter_config.json", "adapter_model.safetensors", "head.json"
_RANK = 8
_OF_THE_HEAD = ("id2label", "label2id", "data_labels", "pad_token_id")


def add_lora(
    model: PreTrainedModel, pretrained: PreTrainedModel, base: str, revision: str | None = None
) -> PreTrainedModel:
    """On each linear layer that `pretrained` has. The others are new, and train whole."""
    peft = import_extra("peft", "lora", "LoRA")
    loaded = {name for name, _ in pretrained.base_model.named_modules()}
    prefix = f"{model.base_model_prefix}."
    layers = {n: m for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")}
    old = [
        name for name in layers if name.startswith(prefix) and name.removeprefix(prefix) in loaded
    ]
    new = {name.removeprefix(prefix).partition(".")[0] for name in layers.keys() - old}
    config = peft.LoraConfig(
        task_type="SEQ_CLS",
        revision=revision,
        r=_RANK,
        lora_alpha=2 * _RANK,
        target_modules=old,
        modules_to_save=sorted(new),
        fan_in_fan_out=type(layers[old[0]]).__name__ == "Conv1D",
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
    """Save a model with any code of the user's that it needs, or else only its adapter."""
    model.save_pretrained(folder)
    save_user_code(model, folder)
    if has_lora(model):
        write_json(folder / HEAD, {name: getattr(model.config, name) for name in _OF_THE_HEAD})
