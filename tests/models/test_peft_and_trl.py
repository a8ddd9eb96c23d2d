"""These tests check that the models work with peft's methods and with trl's trainers."""

import math

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close

from tests.models.heads import TEXTS, Case, heads
from tests.models.test_trainer import ONE_STEP, by_hand
from tilt_hf import DataCollatorForArtlang, language_tokenizer, load_artlang
from tilt_hf.data.tokenizers import word_tokenizer

peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
PROMPTING = word_tokenizer(list("abcdefgh"))  # as a causal checkpoint saves it
CAUSAL = {"task_type": "CAUSAL_LM"}
RANDOM_LORA = {"r": 2, "init_lora_weights": False}


def adapter_gradients(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(loss, trained)


@heads()
def test_lora_on_every_layer_trains_and_merges(name):
    case = Case(name)
    batch = Case(name).collate()
    base = case.model(tie_word_embeddings=False)
    kinds = torch.nn.Linear | torch.nn.Embedding
    layers = [key for key, module in base.named_modules() if isinstance(module, kinds)]
    config = peft.LoraConfig(target_modules=layers, lora_alpha=1, **RANDOM_LORA)
    model = peft.get_peft_model(base, config).train()
    loss = model(**batch).loss
    assert all(gradient.any() for gradient in adapter_gradients(model, loss))
    assert_close(model.merge_and_unload()(**batch).loss, loss, rtol=1e-4, atol=0)


@heads("causal")
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(target_modules=["lm_head"], **CAUSAL, **RANDOM_LORA),
        lambda: peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], **CAUSAL),
        lambda: peft.PromptTuningConfig(num_virtual_tokens=2, **CAUSAL),
        lambda: peft.PrefixTuningConfig(num_virtual_tokens=2, **CAUSAL),
    ],
    ids=["head", "saved head", "prompt", "prefix"],
)
def test_an_adapters_loss_and_generation_follow_its_logits(name, config):
    case = Case(name)
    batch = Case(name).collate()
    config = config()
    model = peft.get_peft_model(case.model(eos_token_id=None), config).train()
    if name == "lstm-causal" and isinstance(config, peft.PrefixTuningConfig):
        with pytest.raises(ValueError, match="prefix tuning"):
            model(**batch)
        return
    output = model(**batch)
    implied = case.implied_loss(output.logits[:, -9:], batch["labels"])
    assert_close(output.loss, implied)
    assert_close(adapter_gradients(model, implied), adapter_gradients(model, model(**batch).loss))

    ids = batch["input_ids"][:1, :3]
    asked = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    generated = model.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **asked)
    ids = generated.sequences
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert_close(torch.stack(generated.logits, 1), logits[:, -4:-1])


@heads("causal")
def test_adapters_that_depend_on_the_row_or_the_position(name):
    case = Case(name)
    batch = Case(name).collate()
    del batch["labels"]
    options = {"target_modules": "all-linear", **CAUSAL, **RANDOM_LORA}
    plain = case.model()(**batch).logits
    model = peft.get_peft_model(case.model(), peft.LoraConfig(**options)).eval()
    mixed = model(**batch, adapter_names=["__base__", "default"] * 2).logits
    assert_close(mixed[::2], plain[::2])
    assert_close(mixed[1::2], model(**batch).logits[1::2])

    config = peft.LoraConfig(alora_invocation_tokens=[9], **options)  # the fifth word of row 0
    activated = peft.get_peft_model(case.model(), config).eval()(**batch).logits
    is_changed = ((activated - plain).abs().amax(2) > 1e-4).long()
    assert is_changed.tolist() == [[0] * 5 + [1] * 4] + [[0] * 9] * 3


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_reach_a_classifier(method):
    case = Case("transformer-causal_classifier")
    config = getattr(peft, method)(num_virtual_tokens=2, task_type="SEQ_CLS")
    model = peft.get_peft_model(case.model(), config)
    output = model(**case.collate())
    alone = [model(**case.collate([text])).logits for text in TEXTS]
    assert_close(output.logits, torch.cat(alone))
    assert all(gradient.any() for gradient in adapter_gradients(model, output.loss))


@heads("classifier", "causal_classifier")
def test_a_classifiers_adapter_saves_with_its_head(name, tmp_path):
    case = Case(name)
    batch = Case(name).collate()
    config = peft.LoraConfig(target_modules="all-linear", task_type="SEQ_CLS")
    model = peft.get_peft_model(case.model(), config)
    before, _ = by_hand(model, model(**batch).loss)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(case.model(), tmp_path)
    assert_close(loaded(**batch).loss, model(**batch).loss)
    assert loaded(**batch).loss != before


@heads("causal")
def test_sft_trains_a_checkpoint_with_its_default_settings(name, tmp_path):
    """Only the device is set, since the defaults ask for a GPU's bf16."""
    start = Case(name).model()
    start.save_pretrained(tmp_path / "start")
    PROMPTING.save_pretrained(tmp_path / "start")
    args = trl.SFTConfig(tmp_path / "out", use_cpu=True)
    rows = Dataset.from_dict({"text": TEXTS})
    trainer = trl.SFTTrainer(str(tmp_path / "start"), args, train_dataset=rows)
    loss = trainer.train().training_loss

    batch = DataCollatorForArtlang(PROMPTING)([PROMPTING(text) for text in TEXTS])
    assert loss == pytest.approx(start(**batch).loss.item(), rel=0.02)
    assert trainer.model.float().eval()(**batch).loss < start(**batch).loss
    pairs = zip(start.parameters(), trainer.model.parameters(), strict=True)
    assert not any(before.equal(after) for before, after in pairs)


@heads("causal")
@pytest.mark.parametrize("setting", ["packing", "padding_free"])
def test_sft_keeps_packed_sentences_apart(name, setting, tmp_path):
    model = Case(name).model()
    trained = Case(name).model()
    batch = DataCollatorForArtlang(PROMPTING)([PROMPTING(text) for text in TEXTS])
    args = trl.SFTConfig(tmp_path, **ONE_STEP, bf16=False, max_length=16, **{setting: True})
    rows = Dataset.from_dict({"text": TEXTS})
    trainer = trl.SFTTrainer(trained, args, train_dataset=rows, processing_class=PROMPTING)
    stepped = torch.tensor(trainer.train().training_loss), dict(trained.named_parameters())
    assert_close(stepped, by_hand(model, model(**batch).loss))


@heads("causal")
@pytest.mark.parametrize("language", [{"name": "dyck"}, {"name": "zipf", "lengths": 6}])
@pytest.mark.parametrize("action", ["train", "evaluate"])
def test_sft_refuses_a_languages_own_ids_and_takes_its_text(name, language, action, tmp_path):
    rows = load_artlang(**language, vocab_size=8, num_sentences=4, num_held_out=1)["train"]
    tokenizer = language_tokenizer(**language, vocab_size=8)
    args = trl.SFTConfig(tmp_path, **ONE_STEP, bf16=False)

    def loss_of(rows):
        parts = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer}
        trainer = trl.SFTTrainer(Case(name).model(), args, **parts)
        if action == "train":
            return trainer.train().training_loss
        return trainer.evaluate()["eval_loss"]

    with pytest.raises(ValueError, match="select_columns"):
        loss_of(rows)
    expected = Case(name).model()(**DataCollatorForArtlang(tokenizer)(list(rows))).loss
    assert loss_of(rows.select_columns("text")) == pytest.approx(expected.item(), rel=1e-5)


@heads("causal")
def test_dpo_prefers_the_chosen_text(name, tmp_path):
    model = Case(name).model()
    rows = Dataset.from_list([{"prompt": "a b", "chosen": " c d", "rejected": " h"}])
    args = trl.DPOConfig(tmp_path, **ONE_STEP, bf16=False)
    parts = {"train_dataset": rows, "processing_class": PROMPTING}
    trainer = trl.DPOTrainer(model, Case(name).model(), args, **parts)

    def margin():
        ids = [torch.tensor([PROMPTING(f"a b {end} </s>").input_ids]) for end in ("c d", "h")]
        chosen, rejected = (model(row, labels=row, num_items_in_batch=1).loss for row in ids)
        return rejected - chosen

    before = margin()
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)
    assert margin() > before
