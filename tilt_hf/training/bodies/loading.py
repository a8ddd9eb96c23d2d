"""Reads a checkpoint's config, weights and tokenizer."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_utils import load_state_dict

from tilt_hf.adapters import adapter_for, language_model_of
from tilt_hf.adapters.base import USER_MODEL, build_hf_model, fix_base_model_prefix, is_distributed
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.adapters.user_model import user_model_config
from tilt_hf.config.fields import object_label
from tilt_hf.config.run import ELMO
from tilt_hf.data.files.resolve import data_label
from tilt_hf.data.tokenizers import elmo_tokenizer, is_word_level, read_tokenizer, tokenizer_digest
from tilt_hf.errors import TiltError, add_note, one_line_message, require
from tilt_hf.hub.pull import checkpoint_files, locate_checkpoint
from tilt_hf.models import ElmoConfig
from tilt_hf.models import _auto as our_models
from tilt_hf.models.encoders import is_user_class
from tilt_hf.models.user_classes import USER_CLASSES
from tilt_hf.runs import RunFolder, checkpoint_step
from tilt_hf.storage import file_digest, value_digest
from tilt_hf.training.bodies.lora import ADAPTER, HEAD, add_lora, has_lora, restore_lora
from tilt_hf.training.bodies.user_code import load_user_code
from tilt_hf.training.bodies.weights import (
    body_digest,
    copy_of,
    keeping_random_state,
    saved_buffers,
    tensor_digest,
)
from tilt_hf.training.devices import usable_gpus
from tilt_hf.user_code import is_import_path, public_address

_COMPILED = "_orig_mod."
_MAX_SAVED_PARAMETERS = 20_000_000  # saving a copy of a larger model for a check takes too long
_USER_MODEL_KEYS = (USER_MODEL, "auto_map")  # what `user_model_config` adds


@dataclass(frozen=True)
class Checkpoint:
    """A model as the user gave it: an object, a config, a folder, a Hub id or the built-in ELMo.

    Attributes:
        name: The model's name in results, which contains no local path.
        config: A copy of the model's config.
        folder: The folder that holds the model, if it was given as a folder or a Hub id.
        model_object: The user's own model object, if one was given. It is copied and never changed.
    """

    name: str
    config: PreTrainedConfig
    folder: Path | None = None
    model_object: PreTrainedModel | None = None

    @classmethod
    def open(
        cls,
        model: str | PreTrainedModel | PreTrainedConfig,
        revision: str | None = None,
        token: str | None = None,
        weights: bool = True,
        trust_code: bool = False,
    ) -> "Checkpoint":
        """Locate `model` and read its config. With `weights`, also download its weights.

        With `trust_code`, any user code in the checkpoint is run, and `model` may name a class.
        """
        if isinstance(model, str) and ":" in model and is_import_path(model):
            require(
                trust_code,
                f"Loading {model} would run its code. If you trust it, pass --trust_code.",
            )
            require(not weights, f"The class {model} has no weights. Give a checkpoint instead.")
            return cls(public_address(model), user_model_config(model))
        if isinstance(model, PreTrainedConfig):
            require(not weights, f"A {type(model).__name__} has no weights. Give a model instead.")
            checkpoint = cls(object_label(model), language_model_of(deepcopy(model)))
            if name := adapter_for(checkpoint.config).user_class_name:
                load_user_code(name, checkpoint.origin, trust_code)
            return checkpoint
        if isinstance(model, PreTrainedModel):
            config = deepcopy(model.config)
            if _is_unregistered(model):
                config = user_model_config(type(model), config)
            config = config if weights else language_model_of(config)
            checkpoint = cls(object_label(model), config, None, model)
            if name := adapter_for(config).user_class_name:
                # A `transformers` class may have loaded a config that names user code, without
                # running that code.
                has_run = type(model).__module__.startswith("transformers_modules.")
                load_user_code(name, checkpoint.origin, trust_code or has_run)
            return checkpoint
        is_local = Path(model).expanduser().is_dir()
        if is_local and revision is None:
            folder = newest_checkpoint(Path(model).expanduser())
        else:
            folder = newest_checkpoint(locate_checkpoint(model, revision, token, weights=weights))
        config = read_config(folder, trust_code)
        config = config if weights else language_model_of(config)
        return cls(data_label(folder) if is_local else model, config, folder)

    @classmethod
    def elmo(cls) -> "Checkpoint":
        return cls(ELMO, ElmoConfig())

    @property
    def origin(self) -> Path | None:
        """Return the checkpoint's folder, or the local folder that a model object came from."""
        loaded_from = Path(self.config.name_or_path)
        is_there = self.config.name_or_path and (loaded_from / "config.json").is_file()
        return self.folder or (loaded_from if is_there else None)

    def model(self, *, bare: bool = False) -> PreTrainedModel:
        """Return a new copy of the model, in fp32 on the CPU. With `bare`, it may lack its head."""
        if self.model_object is None:
            assert self.folder is not None
            return load_model(self.folder, bare=bare)
        require(
            not has_lora(self.model_object),
            f"This {self.name} has a peft adapter. Merge it into the weights first.",
        )
        model = copy_of(self.model_object).cpu().float().eval()
        if hasattr(self.config, USER_MODEL):
            model.config.update({name: getattr(self.config, name) for name in _USER_MODEL_KEYS})
        return fix_base_model_prefix(model)

    def language_model(self) -> PreTrainedModel:
        """Return a new copy of the model with its language modelling head, which it must have."""
        if self.model_object is None:
            assert self.folder is not None
            return load_language_model(self.folder)
        require(
            self.model_object.get_output_embeddings() is not None,
            f"A {type(self.model_object).__name__} has no language modelling head. Give a causal "
            "or masked language model.",
        )
        return self.model()

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Load the model's tokenizer. For a model object, look where it was loaded from."""
        if self.origin:
            return load_tokenizer(self.origin)
        if isinstance(self.config, ElmoConfig):
            return elmo_tokenizer()
        require(
            self.config.name_or_path,
            f"{self.name} has no tokenizer. Give one with the setting tokenizer.",
        )
        return load_tokenizer(locate_checkpoint(self.config.name_or_path, weights=False))

    def tokenizer_or_none(self) -> PreTrainedTokenizerBase | None:
        with suppress(TiltError):
            return self.tokenizer()
        return None

    def weights_digest(self, model: PreTrainedModel) -> str:
        """Return a hash of the weights of `model`, which was loaded from this checkpoint.

        It also covers the persistent buffers if the user passed a model object or wrote the model's
        class, since the user may then have set their values.
        """
        has_buffers = self.model_object is not None or adapter_for(self.config).user_class_name
        buffers = saved_buffers(model) if has_buffers else {}
        return tensor_digest(dict(model.named_parameters()) | buffers)

    def digest(self, with_tokenizer: bool) -> str | None:
        """Hash the config, and the tokenizer if `with_tokenizer` is true, but not the weights."""
        if self.name == ELMO and self.folder is None:
            return None
        if self.folder is None:
            config = json.loads(self.config.to_json_string())
            tokens = []
            if with_tokenizer and (tokenizer := self.tokenizer_or_none()) is not None:
                tokens = [tokenizer_digest(tokenizer)]
        else:
            config = json.loads((self.folder / "config.json").read_bytes())
            files = checkpoint_files(self.folder, weights=False) if with_tokenizer else []
            tokens = [file_digest(file) for file in files if file.name != "config.json"]
        config.pop("transformers_version", None)
        return value_digest([config, tokens])


def require_as_configured(model: PreTrainedModel) -> None:
    """Raise an error if the user has edited the model's modules in memory.

    Training builds a new model from the config, so such edits would be lost.
    """
    try:
        with torch.device("meta"), keeping_random_state(), quiet_transformers():
            built = type(model)(deepcopy(model.config))
    except TypeError:  # its head takes more than a config
        return
    actual, expected = map(_module_classes, (model, built))
    for name in actual | expected:
        require(
            actual.get(name) == expected.get(name),
            f"This {type(model).__name__} was edited after it was built: its module {name} is "
            f"{actual.get(name, 'nothing')}, but its config builds "
            f"{expected.get(name, 'nothing')} there. A run rebuilds the model from its config, so "
            "the edit would be lost. Make the change in the config, or in your own class.",
        )


def _module_classes(model: PreTrainedModel) -> dict[str, str]:
    """Return the class name of each module in the body, except embeddings, output and pooler."""
    body = adapter_for(model.config).body(fix_base_model_prefix(copy(model)))
    ends = [model.get_output_embeddings()]
    with suppress(NotImplementedError):
        ends.append(model.get_input_embeddings())
    return {
        name: type(module).__name__
        for name, module in body.named_modules(remove_duplicate=False)
        if module not in ends and name.partition(".")[0] != "pooler"
    }


def _is_unregistered(model: PreTrainedModel) -> bool:
    """Return whether the `Auto` classes would build something else from this model's config."""
    part = model if model.get_output_embeddings() is not None else model.base_model
    if type(part).__module__.startswith("transformers.") or model.config.model_type[:4] == "tilt":
        return False
    mappings = (
        transformers.MODEL_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
    )
    return all(mapping.get(type(model.config), None) is not type(part) for mapping in mappings)


def newest_checkpoint(folder: Path) -> Path:
    """Return the newest `checkpoint-N` folder in `folder`, unless `folder` is itself a model.

    A `Trainer` that was never asked to save its model leaves only such folders.
    """
    saved = [
        path for path in folder.glob("checkpoint-*") if (path / "trainer_state.json").is_file()
    ]
    if not saved or (folder / "config.json").exists() or RunFolder(folder).is_started:
        return folder
    newest = max(saved, key=checkpoint_step)
    add_note(
        f"The model is loaded from {newest.name}, the newest checkpoint in {data_label(folder)}."
    )
    return newest


@contextmanager
def quiet_transformers(*, warnings: bool = False) -> Iterator[None]:
    """Hide the progress bars of `transformers`, and its warnings unless `warnings` is true.

    The warnings would report the weights of a head that tilt_hf leaves out on purpose.
    """
    log = transformers.logging
    verbosity = log.get_verbosity()
    had_bars = log.is_progress_bar_enabled()
    log.set_verbosity(verbosity if warnings else log.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


def read_config(folder: Path, trust_code: bool = False) -> PreTrainedConfig:
    """Return the config of the checkpoint in `folder`.

    No code in the folder is run, except that of a user's own class under `trust_code`.
    """
    run = RunFolder(folder)
    require(
        run.is_finished or not run.is_started,
        f"The run in {folder} is unfinished. Run its command again, or use one of its "
        "checkpoint-N folders.",
    )
    require(
        (folder / "config.json").is_file() or not (folder / ADAPTER).is_file(),
        f"{folder} holds only an adapter. Merge it into its model with peft, and save that.",
    )
    require(
        (folder / "config.json").is_file(),
        f"{folder} is not a checkpoint, because it has no config.json.",
    )
    try:
        # A config may name an attention kernel on the Hub, which `transformers` would then run.
        stored = json.loads((folder / "config.json").read_bytes())
        if any("_implementation" in key and "/" in str(stored[key]) for key in stored):
            raise ValueError("its config asks for a kernel from the Hub, which is code.")
        config_class = transformers.AutoConfig
        if name := stored.get(USER_MODEL):
            load_user_code(name, folder, trust_code)
            config_class = USER_CLASSES[name].definition.config_class
        elif stored.get("model_type") == "tilt" and is_user_class(stored.get("encoder", "")):
            load_user_code(stored["encoder"], folder, trust_code)
        config = config_class.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = str(folder)
    except TiltError:
        raise
    except Exception as error:  # configs validate themselves with errors of many kinds
        raise TiltError(f"Cannot read the model in {folder}: {one_line_message(error)}") from error
    if training_format := run.finished_results().get("trained_on"):
        TrainingFormat(**training_format).record_in(config)
    return config


def load_model(
    folder: Path, *, bare: bool = False, head: type[PreTrainedModel] | None = None
) -> PreTrainedModel:
    """Load the model in `folder` as the class that saved it. With `bare`, leave out its head.

    `head` is a model class to use if its name is that of the class that saved the model. It is
    needed for a user's own class, which cannot be looked up by name.
    """
    config = read_config(folder)
    saved_as = "" if hasattr(config, USER_MODEL) else (config.architectures or [""])[0]
    model_class = getattr(our_models, saved_as, None) or getattr(transformers, saved_as, object)
    model_class = head if head and head.__name__ == saved_as else model_class
    is_model = isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)
    if bare and is_model:
        with suppress(TiltError):  # some load only as the class that saved them
            return _load_as(adapter_for(config).bare_class, folder, config)
    return _load_as(model_class if is_model else adapter_for(config).bare_class, folder, config)


def load_language_model(folder: Path) -> PreTrainedModel:
    """Load the model in `folder` with the language modelling head that it was saved with."""
    config = read_config(folder)
    saved_as = (config.architectures or [""])[0]
    require(
        not re.search("Classification|Answering|Choice|Parsing|Probing", saved_as),
        f"The model in {folder} is a {saved_as}, which has no language modelling head. Give a "
        "causal or masked language model.",
    )
    return _load_as(adapter_for(config).lm_class, folder, config)


def load_weights(
    model_class: type[PreTrainedModel], folder: Path, config: PreTrainedConfig, dtype: torch.dtype
) -> tuple[PreTrainedModel, list[str]]:
    """Load a model from `folder`, and return it with the names of the weights that it lacks.

    If the model was saved under `torch.compile`, the names of its weights contain `_orig_mod.`,
    which is removed here. The `key_mapping` option of `from_pretrained` is not used for this,
    because it would restore the old names when the model is saved.
    """
    options = {"config": config, "dtype": dtype, "output_loading_info": True}
    model, report = model_class.from_pretrained(folder, **options)
    if any(_COMPILED in name for name in report["unexpected_keys"]):
        files = list(folder.glob("model*.safetensors")) or folder.glob("pytorch_model*.bin")
        saved = (load_state_dict(str(file)).items() for file in files)
        weights = {name.replace(_COMPILED, ""): tensor for part in saved for name, tensor in part}
        model, report = type(model).from_pretrained(None, state_dict=weights, **options)
    return model, sorted(report["missing_keys"])


def _load_as(
    model_class: type[PreTrainedModel], folder: Path, config: PreTrainedConfig
) -> PreTrainedModel:
    RunFolder(folder).require_intact()
    try:
        with quiet_transformers():
            model, missing = load_weights(model_class, folder, config, torch.float32)
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise TiltError(f"Cannot load the checkpoint in {folder}: {error}") from error
    # `from_pretrained` fills missing weights at random, which would pass for pretrained ones.
    # Masked language models are often saved without a pooler, which they do not use.
    if any(name.startswith("pooler.") for name in missing):
        model.pooler = None
        missing = [name for name in missing if not name.startswith("pooler.")]
    require(not missing, f"The checkpoint in {folder} lacks weights: {', '.join(missing[:3])}.")
    body = RunFolder(folder).finished_results().get("encoder_sha256")
    require(
        adapter_for(config).has_own_tokenizer or body in (None, body_digest(model)),
        f"The weights in {folder} are damaged: they are not those that this run saved.",
    )
    return fix_base_model_prefix(model)


def is_cheap_to_save(model: PreTrainedModel) -> bool:
    """Return whether a check may save a copy of the model to disk.

    The model must be small. The run must also have one process, since in distributed training only
    the first process would write the files.
    """
    return model.num_parameters() < _MAX_SAVED_PARAMETERS and not is_distributed()


def save_and_reload(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model as `from_pretrained` would load it from a checkpoint.

    `from_pretrained` leaves unsaved buffers uninitialised, and that memory may happen to hold
    harmless values. So torch's deterministic mode is turned on, which fills it with NaN.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with TemporaryDirectory() as folder, quiet_transformers():
            if is_cheap_to_save(model):
                model.save_pretrained(folder)
                return type(model).from_pretrained(folder)
            config = deepcopy(model.config)
            weights = model.state_dict()
            return type(model).from_pretrained(None, config=config, state_dict=weights)
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def model_to_resume(model: PreTrainedModel, checkpoint: Path | None) -> PreTrainedModel:
    """Return the model into which a resumed run should load `checkpoint`.

    That is `model`, unless the checkpoint's config has other sizes. Then a new model is built from
    that config.
    """
    if checkpoint is None or has_lora(model):
        return model
    saved = read_config(checkpoint)
    saved_sizes, current_sizes = (
        {
            k: v
            for k, v in config.to_dict().items()
            if type(v) in (int, list) and k != "architectures"
        }
        for config in (saved, model.config)
    )
    return model if saved_sizes == current_sizes else type(model)(saved)


def load_lora_model(folder: Path) -> PreTrainedModel:
    """Load a LoRA run's classifier, and check that its base model has not changed since."""
    RunFolder(folder).require_intact()
    adapter = json.loads((folder / ADAPTER).read_bytes())
    base = locate_checkpoint(adapter["base_model_name_or_path"], adapter.get("revision"))
    body = load_model(base, bare=True)
    require(
        body_digest(body) == RunFolder(folder).result().results["model"]["sha256"],
        f"The base model's weights have changed since the LoRA adapter in {folder} was trained on "
        "them. Restore the original model, or train the adapter again.",
    )
    head = json.loads((folder / HEAD).read_bytes())
    head["id2label"] = {int(index): name for index, name in head["id2label"].items()}
    config = adapter_for(body.config).with_overrides(problem_type=None, **head)
    model = build_hf_model(transformers.AutoModelForSequenceClassification, config)
    model.base_model.load_state_dict(body.state_dict(), strict=False)
    return restore_lora(add_lora(model, body, str(base)), folder).eval()


def load_for_inference(
    folder: Path, head: type[PreTrainedModel] | None = None, trust_code: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model, on a GPU if there is one, and its tokenizer."""
    if trust_code and not (folder / ADAPTER).is_file():
        read_config(folder, trust_code)
    model = (
        load_lora_model(folder) if (folder / ADAPTER).is_file() else load_model(folder, head=head)
    )
    model = model.to("cuda" if usable_gpus() else "cpu")
    return model, load_tokenizer(folder)


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Load the tokenizer in `folder`. If it has no padding token, it pads with its end token."""
    has_files = any(any(folder.glob(name)) for name in ("vocab.*", "*.model", "tokenizer.json"))
    require(has_files, f"{folder} has no tokenizer. Save one there with save_pretrained.")
    try:
        tokenizer = read_tokenizer(folder)
    except (OSError, ValueError) as error:
        raise TiltError(f"Cannot load the tokenizer in {folder}: {error}") from error
    return _with_pad_token(tokenizer)


def open_tokenizer(
    tokenizer: str | PreTrainedTokenizerBase, token: str | None = None
) -> PreTrainedTokenizerBase:
    """Load a tokenizer from a folder or a Hub id, or copy the user's own object."""
    if isinstance(tokenizer, str):
        return load_tokenizer(locate_checkpoint(tokenizer, None, token, weights=False))
    return _with_pad_token(deepcopy(tokenizer))


def generation_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return the tokenizer to save with a causal language model, which appends no end token.

    `language_tokenizer` appends one for training, but a prompt that ended with it could not be
    continued.
    """
    if not (is_word_level(tokenizer) and getattr(tokenizer, "add_eos_token", False)):
        return tokenizer
    tokenizer = deepcopy(tokenizer)
    tokenizer.add_bos_token = True
    tokenizer.add_eos_token = False
    return tokenizer


def _with_pad_token(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
