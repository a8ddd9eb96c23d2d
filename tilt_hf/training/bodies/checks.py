"""Finds out how a `transformers` architecture behaves, by running it briefly before training."""

import bisect

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from tilt_hf.adapters import Capabilities, ModelAdapter, adapter_for
from tilt_hf.errors import TiltError, add_note, is_out_of_memory, require
from tilt_hf.training.bodies.layer_checks import HALF_DTYPES, check_layers
from tilt_hf.training.bodies.leaks import LeakSearch, differ, perturb_weights
from tilt_hf.training.bodies.loading import is_cheap_to_save, quiet_transformers, save_and_reload
from tilt_hf.training.bodies.weights import seeded_rng
from tilt_hf.user_code.failures import running_user_code

_LENGTH = 12
# The length of the test row that holds two sentences. It exceeds the size of the blocks that some
# kinds of attention pool.
_SHARED_ROW = 200


def probe_model(
    model: PreTrainedModel, longest: int, *, is_lm: bool, precision: str = "no"
) -> tuple[Capabilities, bool]:
    """Find out what a model can do, and refuse one that would give wrong numbers or fail later.

    Args:
        model: A disposable copy of the model, since the checks change its weights.
        longest: The number of tokens in the longest input that the model will receive.
        is_lm: Whether it has the head of a language model.
        precision: The mixed precision that it is to train in.

    Returns:
        The model's capabilities, and whether a training step in `precision` gives finite values.
    """
    adapter = adapter_for(model.config)
    if adapter.has_user_layer:
        return Capabilities(), check_layers(model, longest, precision)
    is_decoder = is_lm and not adapter.is_bidirectional
    failure = f"This {model.config.model_type} model does not run on plain token ids"
    with (
        seeded_rng(0, "checks"),
        quiet_transformers(),
        running_user_code(failure),
        torch.enable_grad(),
    ):
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        inputs = _random_inputs(model, 2, min(_LENGTH, longest))
        require_length(model.train(), longest)
        require(
            _has_finite_step(model, inputs, "no"),
            f"This {model.config.model_type} model gives a loss or gradients that are not finite "
            "(NaN or infinity), even in fp32. Check its weights and its config.",
        )
        is_finite = precision == "no" or _works_in(model, inputs, precision)
        with torch.no_grad():
            for parameter in model.eval().parameters():
                # A parameter that is all zeros would hide which inputs the model depends on.
                if parameter.requires_grad and not parameter.any():
                    parameter.normal_(std=0.02)
            table = model.get_input_embeddings().weight
            # The padding token's embedding may be all zeros too.
            table[~table.any(1)] = table.std() * torch.randn_like(table[0])
            if is_decoder:
                require_causal(model)
            if adapter.code_digest():
                perturb_weights(model)
                search = _leak_search(model, is_decoder)
                for in_training in (True, False):  # batch statistics mix rows only in training
                    search.run(longest, in_training=in_training)
            capabilities = Capabilities(
                ignores_padding=_ignores_padding(model, inputs),
                has_plain_head=is_decoder and _has_plain_head(model, inputs),
                can_share_rows=is_decoder and _can_share_rows(model, adapter.max_positions),
                has_auxiliary_loss=is_lm
                and _adds_to_the_loss(model, inputs, adapter.is_bidirectional),
            )
            if adapter.code_digest() or is_cheap_to_save(model):
                _check_reloading(model, inputs)
    return capabilities, is_finite


def check_decoder(model: PreTrainedModel, adapter: ModelAdapter, longest: int = 0) -> None:
    """Check a model that will be scored but not trained, without changing it.

    For example, a causal model must not see later tokens, and must accept `longest` tokens.
    """
    if adapter.has_user_layer:
        check_layers(model, longest or _LENGTH)
    elif adapter.needs_checking and not adapter.is_bidirectional:
        require_causal(model)
        if longest:
            require_length(model.eval(), longest)
        if adapter.code_digest():
            failure = f"This {model.config.model_type} model does not run on plain token ids"
            with seeded_rng(0, "checks"), running_user_code(failure):
                _leak_search(model, is_causal=True).run(longest or _LENGTH, in_training=False)


def _has_plain_head(model: PreTrainedModel, inputs: dict[str, Tensor]) -> bool:
    """Return whether the logits are simply the output of one linear layer.

    That output is enlarged for the test, to expose any cap on the logits, such as Gemma 2's.
    """
    layer = model.get_output_embeddings()
    outputs = []
    if type(layer) is not torch.nn.Linear:
        return False

    def enlarge(_: object, __: object, output: Tensor) -> Tensor:
        outputs.append(output * (1000 / output.abs().max()))
        return outputs[-1].clone()

    with layer.register_forward_hook(enlarge):
        logits = model(**inputs).logits
    is_whole = len(outputs) == 1 and outputs[0].shape[:-1] == inputs["input_ids"].shape
    return is_whole and torch.equal(outputs[0], logits)


def _can_share_rows(model: PreTrainedModel, positions: int | None) -> bool:
    """Return whether two sentences can be packed into one row without affecting each other.

    The second sentence must get the same logits as it does alone, up to rounding, and they must not
    change at all when the first sentence changes.
    """
    length = min(positions or _SHARED_ROW, _SHARED_ROW)
    sizes = [length - length // 8, length // 8]
    first, second = _random_inputs(model, 2, length)["input_ids"].split(sizes, 1)
    position_ids = torch.cat([torch.arange(size, device=model.device) for size in sizes]).repeat(
        2, 1
    )
    try:
        after, after_another = (
            model(
                input_ids=torch.cat([before, second], 1), position_ids=position_ids, use_cache=False
            ).logits[:, sizes[0] :]
            for before in (first, first.flip(0))
        )
        alone = model(input_ids=second, attention_mask=torch.ones_like(second)).logits
    # A model that needs a mask, or takes no position ids, may raise any kind of error.
    except Exception:
        return False
    return torch.equal(after, after_another) and not differ(alone, after)


def _check_reloading(model: PreTrainedModel, inputs: dict[str, Tensor]) -> None:
    """Check that saving and loading the model leaves its behaviour unchanged."""
    # This fills the padding token's row too, as training may.
    embeddings = model.get_input_embeddings().weight.normal_()
    kind = model.config.model_type
    with running_user_code(f"This {kind} model cannot be saved and loaded"):
        reloaded = save_and_reload(model)
    if adapter_for(model.config).code_digest():
        advice = (
            "from_pretrained restores only parameters and persistent buffers. Keep every other "
            "tensor, such as a mask or rotary frequencies, in a buffer with persistent=True, or "
            "fill it in _init_weights."
        )
        with running_user_code(f"{advice} Once it is saved and loaded, this {kind} model fails"):
            logits = reloaded.to(model.device)(**inputs).logits
        require(
            not differ(model(**inputs).logits, logits),
            f"This {kind} model gives different logits after it is saved and loaded. {advice}",
        )
    if not torch.equal(embeddings.cpu(), reloaded.get_input_embeddings().weight.cpu()):
        add_note(
            f"transformers changes the embeddings of a {kind} model when it loads them, so the "
            "saved model gives slightly different scores."
        )


def _ordinary_ids(model: PreTrainedModel) -> Tensor:
    """Return the lowest token ids that are not special tokens, in ascending order."""
    special = [v for k, v in model.config.to_dict().items() if k.endswith("_token_id")]
    return torch.tensor([i for i in range(min(model.config.vocab_size, 500)) if i not in special])


def _random_inputs(model: PreTrainedModel, rows: int, length: int) -> dict[str, Tensor]:
    """Return a batch of random token ids, none of them special, with its attention mask."""
    ordinary = _ordinary_ids(model)
    ids = ordinary[torch.randint(len(ordinary), (rows, length))].to(model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def require_causal(model: PreTrainedModel) -> None:
    """Raise an error if changing a later token changes the logits at an earlier position.

    The test runs with and without padding, since a model may build its mask differently for each.
    """
    with seeded_rng(0, "causality"):
        inputs = _random_inputs(model, 2, _LENGTH)
        half = _LENGTH // 2
    for padded in (0, 1):
        inputs["attention_mask"][1, _LENGTH - padded :] = 0
        changed = inputs["input_ids"].clone()
        changed[:, half:] = changed[:, half:].flip(0, 1)
        before, after = (
            model(**inputs | {"input_ids": ids}).logits for ids in (inputs["input_ids"], changed)
        )
        require(
            not differ(before[:, :half], after[:, :half]),
            f"This {model.config.model_type} model is not causal: changing a later token changes "
            "an earlier logit, so it would see the word that it should predict. Turn off "
            "bidirectional attention in its config, or use another model.",
        )


def _leak_search(model: PreTrainedModel, is_causal: bool) -> LeakSearch:
    """Return a test of whether a user's own model sees other rows of a batch, or later tokens."""
    ordinary = _ordinary_ids(model).to(model.device)

    def change(ids: Tensor) -> Tensor:
        shifts = torch.randint(1, max(2, len(ordinary)), ids.shape).to(ids)
        return ordinary[(torch.searchsorted(ordinary, ids) + shifts) % len(ordinary)]

    return LeakSearch(
        f"This {model.config.model_type} model",
        model,
        lambda rows, length: _random_inputs(model, rows, length)["input_ids"],
        change,
        lambda ids: model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits,
        is_causal,
    )


def _ignores_padding(model: PreTrainedModel, inputs: dict[str, Tensor]) -> bool:
    """Return whether padding on the right leaves the model's outputs unchanged.

    If padding does matter, a user's own model is refused, and any other model gets a note.
    """
    if getattr(model.config, "summary_type", "") == "last":  # it is padded on the left
        return False
    if not _padding_matters(model, inputs):
        return True
    device = model.device
    # Confirm the difference in float64. In a model with large activations, such as Pythia, rounding
    # in fp32 can be enough to cause it.
    try:
        is_real = _padding_matters(model.cpu().double(), inputs)
    except RuntimeError:  # one of its kernels does not support float64
        is_real = True
    model.float().to(device)
    require(
        not (is_real and adapter_for(model.config).user_class_name),
        f"Padding changes what this {model.config.model_type} model computes, so its scores would "
        "depend on how the examples are batched. Make it follow attention_mask, and not depend on "
        "the batch's length or size.",
    )
    if is_real:
        add_note(
            f"Padding changes what this {model.config.model_type} model computes, so its scores "
            "depend a little on how the examples are batched."
        )
    return not is_real


def _padding_matters(model: PreTrainedModel, inputs: dict[str, Tensor]) -> bool:
    ids, mask = (
        inputs[name].to(model.device, copy=True) for name in ("input_ids", "attention_mask")
    )
    alone = model(input_ids=ids[:1, :-2], attention_mask=mask[:1, :-2]).logits[0]
    ids[0, -2:] = getattr(model.config, "pad_token_id", None) or 0
    mask[0, -2:] = 0
    return differ(alone, model(input_ids=ids, attention_mask=mask).logits[0][: len(alone)])


@torch.no_grad()
def require_length(model: PreTrainedModel, longest: int) -> None:
    """Raise an error if the model fails on an input of `longest` tokens.

    The test runs on the CPU. There an index that is out of range raises an exception, whereas on a
    GPU it would leave the device unusable.
    """
    device = model.device
    body = model.cpu().base_model

    def fails(length: int) -> bool:
        try:
            body(**_random_inputs(model, 1, length))
        except (IndexError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error) or length <= _LENGTH:
                raise
            return True
        return False

    # Only a table of positions limits the length, so a model without one skips a slow, long pass.
    tables = [m.weight for m in body.modules() if isinstance(m, torch.nn.Embedding)]
    may_have_position_table = len(tables) > 1 or any(b.ndim > 1 for b in body.buffers())
    if (may_have_position_table or longest <= 1024) and fails(longest):
        limit = bisect.bisect(range(longest), False, _LENGTH, key=fails) - 1
        raise TiltError(
            f"The inputs have up to {longest:,} tokens, but this {model.config.model_type} model "
            f"fails on more than {limit:,}. Lower max_length or pack_length."
        )
    model.to(device)


def _has_finite_step(model: PreTrainedModel, inputs: dict[str, Tensor], precision: str) -> bool:
    dtype = HALF_DTYPES.get(precision)
    inputs = inputs | {"attention_mask": inputs["attention_mask"].clone()}
    inputs["attention_mask"][0, -1] = 0
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        logits = model(**inputs).logits
    loss = logits.float().log_softmax(-1)[..., 0].mean()
    loss.backward()
    gradients = [p.grad.isfinite().all() for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return bool(loss.isfinite()) and all(gradients)


def _works_in(model: PreTrainedModel, inputs: dict[str, Tensor], precision: str) -> bool:
    try:
        return _has_finite_step(model, inputs, precision)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False


def _adds_to_the_loss(model: PreTrainedModel, inputs: dict[str, Tensor], is_masked: bool) -> bool:
    """Return whether the model's loss adds an auxiliary term to the cross-entropy.

    An example is a router's balancing loss. The term must not depend on the labels.
    """
    added = []
    for labels in (inputs["input_ids"], inputs["input_ids"].flip(0)):
        try:
            output = model(**inputs, labels=labels)
        # The model cannot compute a loss from text alone.
        except (TypeError, ValueError, RuntimeError):
            return False
        logits, targets = (
            (output.logits, labels) if is_masked else (output.logits[:, :-1], labels[:, 1:])
        )
        if getattr(output, "loss", None) is None:
            return False
        added.append(float(output.loss - cross_entropy(logits.flatten(0, 1), targets.flatten())))
    return abs(added[0]) > 2e-5 and abs(added[0] - added[1]) < 1e-5 + 1e-3 * abs(added[0])
