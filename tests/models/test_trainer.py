"""These tests run every head with `Trainer`'s options, the usual collators and the pipelines."""

import pytest
import torch
import transformers
from datasets import Dataset
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from tests.models.heads import TEXTS, TOKENIZER, Case, heads

# One plain step of gradient descent, after which the weights show the gradient.
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
ONE_STEP |= {"per_device_train_batch_size": 4, "save_strategy": "no", "disable_tqdm": True}
ONE_STEP |= {"use_cpu": True, "report_to": "none"}


@pytest.fixture
def step(tmp_path):
    """Return a function that trains for one step, and returns the logged loss and new weights."""

    def train(model, collator, rows=TEXTS, trainer=Trainer, **arguments):
        args = TrainingArguments(tmp_path, **ONE_STEP | arguments)
        loss = trainer(model, args, collator, rows).train().training_loss
        return torch.tensor(loss), dict(model.named_parameters())

    return train


def by_hand(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss.detach(), dict(model.named_parameters())


@heads()
def test_accumulation_and_checkpointing_give_the_step_of_the_whole_batch(name, step):
    case = Case(name)
    model = Case(name).model().train()
    expected = by_hand(model, model(**case.collate()).loss)
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert_close(step(case.model(), case.collate, **split, gradient_checkpointing=True), expected)


@heads(without=("parser", "bilm"))
def test_label_smoothing_is_that_of_the_logits(name, step):
    case = Case(name)
    model = Case(name).model()
    batch = Case(name).collate()
    loss = case.implied_loss(model(**batch).logits, batch["labels"], label_smoothing=0.2)
    assert_close(step(case.model(), case.collate, label_smoothing_factor=0.2), by_hand(model, loss))
    assert repr(model).startswith(type(model).__name__)


def test_label_smoothing_is_refused_without_logits(step):
    case = Case("elmo-bilm")
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        step(case.model(), case.collate, label_smoothing_factor=0.2)


@heads()
def test_neftune_adds_noise_to_the_embeddings(name, step):
    case = Case(name)
    model = Case(name).model()
    plain = model(**case.collate()).loss
    noisy, _ = step(model, case.collate, neftune_noise_alpha=1.0)
    assert 1e-5 < abs(noisy - plain) < 0.5


@heads("classifier")
@pytest.mark.parametrize("labels", [[1.5, -2.0, 0.0, 4.0], [[1.0, 0.0], [0.0, 0.0]] * 2])
def test_a_regression_and_several_labels_train_on_sentence_pairs(name, labels, step):
    case = Case(name)
    count = torch.tensor(labels[0]).numel()
    pairs = zip(TEXTS, reversed(TEXTS), labels, strict=True)
    rows = [dict(case.tokenizer(first, second), label=label) for first, second, label in pairs]
    collator = transformers.DataCollatorWithPadding(case.tokenizer)
    model = case.model(num_labels=count)
    expected = by_hand(model, model(**collator(rows)).loss)
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert_close(step(case.model(num_labels=count), collator, rows, **split), expected)


@heads("causal")
@pytest.mark.parametrize("layout", ["left", "multiple", "flattened", "stored"])
def test_every_layout_of_the_sentences_gives_the_same_step(name, layout, step, monkeypatch):
    case = Case(name)
    rows = [{"input_ids": ids} for ids in TOKENIZER(TEXTS).input_ids]
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    model = case.model()
    expected = by_hand(model, model(**collator(rows)).loss)
    if layout == "left":
        monkeypatch.setattr(TOKENIZER, "padding_side", "left")
    elif layout == "multiple":
        collator.pad_to_multiple_of = 16
    else:
        collator = transformers.DataCollatorWithFlattening()
    if layout == "stored":
        rows = Dataset.from_dict(collator(rows))
        collator = transformers.default_data_collator
    assert_close(step(case.model(), collator, rows), expected)


@heads("causal")
@pytest.mark.parametrize(
    "arguments",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"label_smoothing_factor": 0.2},
    ],
)
def test_left_padding_is_refused_where_trainer_would_count_it(name, arguments, step, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "padding_side", "left")
    rows = [{"input_ids": ids} for ids in TOKENIZER(TEXTS).input_ids]
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    with pytest.raises(ValueError, match="padding_side"):
        step(Case(name).model(), collator, rows, **arguments)


@heads("causal", "masked")
def test_labels_on_padding_are_refused_under_accumulation(name, step):
    def collate(texts):
        batch = TOKENIZER(texts, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"]}

    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    with pytest.raises(ValueError, match="-100"):
        step(Case(name).model(), collate, **split)


@heads("causal")
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_rows_without_special_tokens_are_refused_unless_they_are_meant(name, smoothing, step):
    rows = [{"input_ids": ids} for ids in TOKENIZER(TEXTS, add_special_tokens=False).input_ids]
    collator = transformers.DataCollatorWithFlattening()
    with pytest.raises(ValueError, match="language_tokenizer"):
        step(Case(name).model(), collator, rows, label_smoothing_factor=smoothing)

    model = Case(name).model()
    expected = by_hand(model, model(**collator(rows)).loss)
    for values in ({"requires_special_tokens": False}, {"bos_token_id": 3}):
        assert_close(step(Case(name).model(**values), collator, rows), expected)


@heads("causal")
def test_rows_without_special_tokens_are_refused_in_evaluation_but_not_in_a_direct_call(
    name, tmp_path
):
    rows = [{"input_ids": ids} for ids in TOKENIZER(TEXTS, add_special_tokens=False).input_ids]
    model = Case(name).model()
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = transformers.Trainer(model, arguments, transformers.DataCollatorWithFlattening())
    with pytest.raises(ValueError, match="language_tokenizer"):
        trainer.evaluate(rows)

    ids = torch.tensor([rows[0]["input_ids"]])
    assert_close(model(ids, use_cache=False).logits, model(ids).logits)


@heads("masked")
def test_the_masking_collator(name, step):
    model = Case(name).model()
    batches = []
    masking = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.5)

    def collate(texts):
        batches.append(masking([TOKENIZER(text) for text in texts]))
        return batches[-1]

    stepped = step(Case(name).model(), collate)
    loss = Case(name).implied_loss(model(**batches[0]).logits, batches[0]["labels"])
    assert_close(stepped, by_hand(model, loss))


@heads("causal")
def test_a_subclass_reads_the_logits_of_a_step_in_mixed_precision(name, step):
    case = Case(name)
    losses = []

    class Reading(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss, output = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            losses.append(case.implied_loss(output.logits.float(), inputs["labels"]).detach())
            return loss

    loss, _ = step(case.model(), case.collate, trainer=Reading, bf16=True)
    assert_close(loss, losses[0], rtol=0.02, atol=0)


@heads(without=("parser", "bilm"))
def test_predict_gathers_the_logits_alone(name, tmp_path):
    case = Case(name)
    args = TrainingArguments(tmp_path, **ONE_STEP, use_cache=True)
    model = case.model()
    batch = case.collate()
    result = Trainer(model, args, case.collate).predict(TEXTS)
    output = model(**batch)
    assert_close(torch.from_numpy(result.predictions), output.logits)
    assert result.metrics["test_loss"] == pytest.approx(output.loss.item())


@heads("causal")
def test_the_generation_pipeline_gives_a_batch_what_it_gives_each_prompt(name, tmp_path):
    model = Case(name).model(eos_token_id=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        TOKENIZER.save_pretrained(tmp_path) and tmp_path, padding_side="left"
    )
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    settings = {"max_new_tokens": 4, "do_sample": False, "add_special_tokens": False}
    alone = [generate(text, **settings) for text in TEXTS]
    assert generate(TEXTS, batch_size=4, **settings) == alone


@heads("classifier", "causal_classifier")
def test_the_classification_pipelines_score_pairs_by_the_logits(name):
    case = Case(name)
    labels = {"contradiction": 0, "neutral": 1, "entailment": 2}
    model = case.model(label2id=labels, id2label=dict(enumerate(labels)))
    logits = model(**case.tokenizer(TEXTS, ["a"] * 4, padding=True, return_tensors="pt")).logits

    classify = transformers.pipeline("text-classification", model, tokenizer=case.tokenizer)
    results = classify([{"text": text, "text_pair": "a"} for text in TEXTS], batch_size=3)
    assert_close(torch.tensor([result["score"] for result in results]), logits.softmax(1).amax(1))

    choose = transformers.pipeline("zero-shot-classification", model, tokenizer=case.tokenizer)
    result = choose(TEXTS[0], ["a"], hypothesis_template="{}", multi_label=True)
    assert result["scores"] == pytest.approx([logits[0, [0, 2]].softmax(0)[1].item()], abs=1e-5)


@heads("classifier")
def test_the_feature_pipeline_gives_the_last_hidden_state(name):
    model = Case(name).model().base_model
    tokenizer = Case(name).tokenizer
    extract = transformers.pipeline("feature-extraction", model, tokenizer=tokenizer)
    expected = model(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state
    assert_close(extract(TEXTS[0], return_tensors=True), expected)
