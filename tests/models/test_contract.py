"""These tests check that every head and encoder behaves as a `transformers` model should."""

import copy

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import BertConfig, BertForSequenceClassification, DataCollatorWithFlattening

from tests.models.heads import TEXTS, TOKENIZER, Case, heads
from tests.models.tools import directions, encoders, gradients, random_batch, small_model
from tilt_hf.models.outputs import DeferredLogits
from tilt_hf.models.packing import HostCopy, PaddedShape

with_logits = heads(without=("parser", "bilm"))
modes = pytest.mark.parametrize("training", [False, True])


def backward(model, loss):
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@with_logits
@modes
def test_the_loss_is_that_of_the_logits(name, training):
    case = Case(name)
    model = case.model().train(training)
    batch = case.collate()
    output = model(**batch)
    implied = case.implied_loss(output.logits, batch["labels"])
    assert_close(output.loss, implied)
    assert_close(model(**batch, return_dict=False), (output.loss, output.logits))
    assert_close(gradients(model, implied), gradients(model, model(**batch).loss))


def test_a_training_steps_logits_cost_nothing_until_they_are_read():
    model = small_model().train()
    batch = random_batch()
    expected = model(batch["input_ids"], batch["attention_mask"]).logits
    output = model(**batch)
    output = type(output)(dict(output.items()))  # as mixed precision rebuilds it
    output[0].backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    deferred = dict(output.items())["logits"]
    assert isinstance(deferred, DeferredLogits)
    assert "value" not in vars(deferred)
    for logits in (output.logits, output["logits"], output[1], output.get("logits"), output[:][1]):
        assert_close(logits, expected)


def test_the_loss_has_a_second_derivative():
    case = Case("transformer-causal")
    model = case.model().train()
    batch = case.collate()

    def curvature(loss):
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return gradients(model, sum(part.square().sum() for part in first))

    implied = case.implied_loss(model(**batch).logits, batch["labels"])
    assert_close(curvature(model(**batch).loss), curvature(implied), rtol=1e-3, atol=1e-4)


@heads()
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_keeps_less_and_changes_nothing(name, reentrant):
    case = Case(name)
    plain = case.model(dropout=0.2).train()
    batch = case.collate()
    repeating = copy.deepcopy(plain)
    repeating.gradient_checkpointing_enable({"use_reentrant": reentrant})
    results = []
    saved_counts = []
    for model in (plain, repeating):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(tensor) or tensor, lambda tensor: tensor
        ):
            loss = model(**batch).loss
        results.append(backward(model, loss))
        saved_counts.append(len(saved))
    assert_close(*results)
    assert saved_counts[1] < saved_counts[0]


@heads("causal", "classifier", without=("elmo",))
def test_gradient_checkpointing_works_with_what_our_own_loops_prepare(name):
    case = Case(name)
    shape = PaddedShape(rows=4, length=12, tokens=40, targets=32)
    model = case.model().train()
    batch = case.collate()
    expected = gradients(model, model(**batch).loss)
    model.gradient_checkpointing_enable()
    prepared = {"host_copy": HostCopy(batch, shape)}
    if case.head == "causal":
        prepared = {"targets": model.targets(batch["attention_mask"], batch["labels"], shape)}
    assert_close(backward(model, model(**batch, **prepared).loss), expected)


@heads(without=("elmo", "probe"))
@modes
def test_inputs_embeds_stand_for_the_ids(name, training):
    model = Case(name).model().train(training)
    batch = Case(name).collate()
    expected = model(**batch)
    output = model(inputs_embeds=model.get_input_embeddings()(batch.pop("input_ids")), **batch)
    assert_close((output.loss, output.logits), (expected.loss, expected.logits))


@heads()
def test_an_argument_changes_nothing_or_is_refused_by_name(name):
    model = Case(name).model().train()
    batch = Case(name).collate()
    usual = {"token_type_ids": batch["attention_mask"], "use_cache": False, "head_mask": None}
    assert_close(model(**batch, **usual).loss, model(**batch).loss)
    with pytest.raises(TypeError, match="encoder_hidden_states"):
        model(**batch, encoder_hidden_states=torch.ones(1))
    with pytest.raises(ValueError, match="input_ids"):
        model(**batch | {"input_ids": batch["input_ids"][None]})


@heads("elmo")
def test_elmo_names_what_it_cannot_do(name):
    model = Case(name).model()
    batch = Case(name).collate()
    for argument in ("inputs_embeds", "output_attentions"):
        with pytest.raises(TypeError, match=argument):
            model(**batch, **{argument: torch.ones(1)})
    with pytest.raises(NotImplementedError, match="resize_token_embeddings"):
        model.resize_token_embeddings(99)
    with pytest.raises(IndexError, match="514"):
        model(**batch | {"input_ids": batch["input_ids"] + 99})


@heads()
@pytest.mark.parametrize("part", ["embeddings", "base_model"])
def test_a_hook_runs_and_sees_the_padded_batch(name, part):
    model = Case(name).model().train()
    batch = Case(name).collate()
    expected = model(**batch).loss
    seen = []
    module = model.base_model if part == "base_model" else model.get_input_embeddings()
    module.register_forward_hook(lambda *call: seen.append(call[2]))
    assert_close(model(**batch).loss, expected)
    [output] = seen
    states = output.last_hidden_state if part == "base_model" else output
    assert states.shape[:2] == batch["input_ids"].shape


@heads(without=("elmo",))
def test_a_hook_inside_the_encoder_sees_the_rows_in_order(name):
    model = Case(name).model().train()
    batch = Case(name).collate()
    expected = model(**batch).loss
    seen = []
    inputs = {key: batch.get(key) for key in ("input_ids", "spellings", "spelling_ids")}
    inputs |= {"attention_mask": batch["attention_mask"], "output_hidden_states": True}
    states = model.tilt(**inputs).hidden_states
    model.tilt.encoder.layers[0].register_forward_hook(lambda *call: seen.append(call[2]))
    loss = model(**batch).loss
    assert_close((loss, gradients(model, loss)), (expected, gradients(model, expected)))
    assert_close(seen[0] * batch["attention_mask"][..., None], states[1])
    assert_close(model.tilt(**inputs).hidden_states, states)


@heads("causal", "masked", "bilm")
def test_a_hook_on_the_output_layer_reaches_the_loss_and_the_scores(name):
    hooked = Case(name).model().train()
    scaled = Case(name).model()
    batch = Case(name).collate()
    hooked.lm_head.register_forward_hook(lambda *call: 2 * call[2])
    scaled.lm_head = copy.deepcopy(scaled.lm_head)
    with torch.no_grad():
        for parameter in scaled.lm_head.parameters():
            parameter *= 2
    assert_close(hooked(**batch).loss, scaled(**batch).loss)
    assert_close(hooked.score_tokens(**batch), scaled.score_tokens(**batch))


@heads(without=("elmo",))
@modes
def test_an_id_beyond_the_vocabulary_explains_the_special_tokens(name, training):
    model = Case(name).model().train(training)
    batch = Case(name).collate()
    batch["input_ids"] = batch["input_ids"].index_fill(1, torch.tensor(1), len(TOKENIZER))
    with pytest.raises(IndexError, match=r"input_ids.*13.*vocab_size.*<unk>"):
        model(**batch)


@heads("causal", "masked", "bilm")
@pytest.mark.parametrize("label", [-1, 13])
def test_a_label_outside_the_vocabulary_is_refused(name, label):
    model = Case(name).model().train()
    batch = Case(name).collate()
    batch["labels"][0, 1] = label
    with pytest.raises(IndexError, match=f"labels.*{label}"):
        model(**batch)


@heads("classifier", "causal_classifier")
@pytest.mark.parametrize(
    ("problem_type", "labels"),
    [
        (None, [0, 2, 1, 1]),
        (None, [0, -100, 1, -100]),
        (None, [1.5, -2.0, -100.0, 0.25]),
        ("regression", [[1.5], [-2.0], [0.0], [0.25]]),
        ("regression", [[1.5, 0, 1], [2, 3, 4], [0, 0, 0], [-1, 1, 0]]),
        (None, [[1.0, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]]),
    ],
)
def test_a_classifiers_loss_is_berts(name, problem_type, labels):
    labels = torch.tensor(labels)
    is_scalar = labels.is_floating_point() and labels.numel() == 4
    values = {"num_labels": 1 if is_scalar else 3, "problem_type": problem_type}
    model = Case(name).model(**values)
    batch = Case(name).collate() | {"labels": labels}
    output = model(**batch)

    shape = {"hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 1}
    bert = BertForSequenceClassification(BertConfig(**shape, **values))
    bert.classifier.register_forward_hook(lambda *_: output.logits)
    assert_close(output.loss, bert(torch.zeros(4, 1, dtype=torch.long), labels=labels).loss)
    assert model.config.problem_type == bert.config.problem_type
    count = (labels != -100).sum()
    assert_close(model(**batch, num_items_in_batch=count).loss, output.loss)


def test_soft_labels_are_averaged_over_rows_whatever_trainer_counts():
    case = Case("lstm-classifier")
    labels = torch.tensor([[0.5, 0.25, 0.25]] * 4)
    model = case.model(problem_type="single_label_classification")
    output = model(**case.collate() | {"labels": labels}, num_items_in_batch=torch.tensor(12))
    assert_close(output.loss, functional.cross_entropy(output.logits, labels))


@pytest.mark.parametrize("problem_type", [None, "regression", "multi_label_classification"])
def test_one_number_a_row_for_several_outputs_is_refused(problem_type):
    case = Case("lstm-classifier")
    with pytest.raises(ValueError, match="num_labels=3"):
        case.model(problem_type=problem_type)(**case.collate() | {"labels": torch.ones(4)})


@heads("causal_classifier", "elmo", without=("bilm",))
def test_a_classifier_without_a_mask_finds_the_padding(name):
    model = Case(name).model()
    batch = Case(name).collate()
    assert_close(model(batch["input_ids"]).logits, model(**batch).logits)


@encoders
@directions
@modes
@pytest.mark.parametrize("marks", ["position_ids", "seq_idx", "flash_attn_kwargs"])
def test_sentences_in_one_row_stay_apart(encoder, bidirectional, training, marks):
    model = small_model(encoder, bidirectional).train(training)
    rows = [{"input_ids": ids} for ids in TOKENIZER(TEXTS).input_ids]
    options = {"return_position_ids": False} | {f"return_{marks}": True}
    output = model(**DataCollatorWithFlattening(**options)(rows))
    alone = [model(torch.tensor([row["input_ids"]])).logits for row in rows]
    assert_close(output.logits, torch.cat(alone, 1))

    padded = dict(TOKENIZER.pad(rows, return_tensors="pt"))
    labels = padded["input_ids"].index_fill(1, torch.tensor(0), -100)
    expected = model(**padded, labels=labels).loss
    assert_close(output.loss, expected)
    assert_close(gradients(model, output.loss), gradients(model, expected))


@encoders
@modes
def test_packed_rows_with_padding_have_the_loss_of_their_logits(encoder, training):
    model = small_model(encoder).train(training)
    batch = random_batch((7, 5))
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] > 0, -100)
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 0], [0, 0, 1, 0, 1, 0, 0]])
    output = model(**batch, position_ids=positions)
    assert_close(output.loss, Case("lstm-causal").implied_loss(output.logits, batch["labels"]))
    assert_close(output.logits[0, 2:6], model(batch["input_ids"][:1, 2:6]).logits[0])
    with pytest.raises(ValueError, match="use_cache"):
        model(**batch, position_ids=positions, use_cache=True)


def test_position_ids_move_a_transformers_tokens():
    model = small_model()
    ids = torch.tensor([[5, 6, 7]])
    spaced = torch.tensor([[9, 9, 5, 6, 9, 7]])
    mask = (spaced != 9).long()
    positions = torch.tensor([[2, 3, 5]])
    moved = model(ids, position_ids=positions).logits
    assert_close(
        moved, model(spaced, mask, position_ids=torch.arange(6)[None]).logits[mask > 0][None]
    )
    assert_close(moved, model(ids, position_ids=positions, use_cache=True).logits)
    assert not moved.allclose(model(ids).logits)


@heads("classifier", "causal_classifier", "parser", "bilm")
def test_a_head_for_whole_rows_refuses_packed_ones(name):
    model = Case(name).model()
    batch = Case(name).collate()
    positions = torch.arange(batch["input_ids"].shape[1])[None]
    assert_close(model(**batch, position_ids=positions).loss, model(**batch).loss)
    with pytest.raises(ValueError, match="position_ids"):
        model(**batch, position_ids=positions % 4)


@modes
def test_shift_labels_and_logits_to_keep(training):
    case = Case("transformer-causal")
    model = case.model().train(training)
    batch = case.collate()
    expected = model(**batch)
    shifted = functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    for logits_to_keep, columns in ((2, [7, 8]), (torch.tensor([0, 3]), [0, 3])):
        output = model(**batch, shift_labels=shifted, logits_to_keep=logits_to_keep)
        assert_close((output.loss, output.logits), (expected.loss, expected.logits[:, columns]))
