"""Tests the tasks `pairs`, `retrieval` and `prompt`, LoRA, and the command `inspect`."""

import io
import json
import random
import re
import shutil
import string
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.torch import save_file
from scipy.stats import binomtest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tests.helpers import MICRO, assert_same_weights, cli, interrupted_after, weights
from tests.stock_models import save_stock_model
from tests.text_tools import OWN, plain_log_probabilities, save_decoder, texts, write_documents
from tilt_hf import TiltError, evaluate_run, pretrain, transfer
from tilt_hf.adapters import adapter_for
from tilt_hf.cli.main import main
from tilt_hf.config.run import command_for
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data import pairs
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.load import load_target
from tilt_hf.storage import value_digest
from tilt_hf.tasks import likelihood
from tilt_hf.tasks.prompting import Prompting, encode_with_answers
from tilt_hf.tasks.retrieval import Retrieval, repeated_rows
from tilt_hf.training.bodies.loading import load_lora_model


def records(run):
    return [
        json.loads(line)
        for line in (run.output_dir / "test_predictions.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("kind", OWN)
def test_shared_prefixes_give_the_plain_numbers(kind, tmp_path, monkeypatch):
    model, generator = (
        AutoModelForCausalLM.from_pretrained(save_decoder(kind, tmp_path / "m", 256)),
        random.Random(0),
    )
    rows = [[0, *generator.choices([1, 2, 3], k=generator.randint(2, 12))] for _ in range(60)]
    queries = [likelihood.Query(row, 1 + number % 2) for number, row in enumerate(rows)]
    sizes, scored = [], likelihood._score_rows
    monkeypatch.setattr(
        likelihood,
        "_score_rows",
        lambda m, batch_rows, n: sizes.append(len(batch_rows)) or scored(m, batch_rows, n),
    )
    for (ids, first), result in zip(
        queries, likelihood.shared_prefix_scores(model, queries), strict=True
    ):
        np.testing.assert_allclose(
            result, plain_log_probabilities(model, ids)[first - 1 :], atol=1e-4
        )
    assert (sizes[-1] < 10) == (kind not in ("mistral", "gpt_neo", "mamba", "mpt", "bloom"))


def test_pairs_by_paradigm_with_ties_and_unknown_words(tmp_path, pretrained):
    run = pretrained()
    rows = [
        ("<1 1>", "1> <1", "a"),
        ("1> <1", "<1 1>", "a"),
        ("<2 2>", "<2 2>", "a"),
        ("<1 1>", "<1 what", "b"),
    ]
    (tmp_path / "p.csv").write_text(
        "sentence_good,sentence_bad,UID\n" + "\n".join(map(",".join, rows))
    )
    given = {"task": "pairs", "data": tmp_path / "p.csv"}
    with pytest.raises(TiltError, match="1 of .*4 .*--known_words_only"):
        evaluate_run(run, **given)
    scored = transfer(run, tmp_path / "run", **given, known_words_only=True)
    assert (
        scored.metrics == evaluate_run(run, **given, known_words_only=True) == evaluate_run(scored)
    )
    names = ("accuracy", "pairs", "ties", "accuracy_by_paradigm")
    assert [scored.metrics[f"test_{name}"] for name in names] == [1 / 3, 3, 1, {"a": 1 / 3}]
    bounds = [scored.metrics[f"test_accuracy_{end}"] for end in ("low", "high")]
    assert bounds == pytest.approx(binomtest(1, 3).proportion_ci(method="wilson"))
    with (tmp_path / "p.csv").open("a") as file:
        file.write("\n<2 2>,<2 2>,c" * 20)
    few = evaluate_run(run, **given)
    assert (few["test_accuracy"], few["test_pairs_with_unknown_words"]) == (pytest.approx(1 / 9), 1)
    ids = [*AutoTokenizer.from_pretrained(run.output_dir)("<1 1>").input_ids, 3]
    expected = plain_log_probabilities(
        AutoModelForCausalLM.from_pretrained(run.output_dir), ids
    ).sum()
    assert records(scored)[0]["good"] == pytest.approx(expected)


def test_pseudo_likelihood(tmp_path):
    folder = save_stock_model("bert", tmp_path / "bert")
    model, tokenizer = (
        AutoModelForMaskedLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    model.save_pretrained(folder)
    (tmp_path / "p.txt").write_text("*a bc b\na bc d \n")
    ids, expected = tokenizer("a bc d", return_tensors="pt").input_ids, 0
    for place in range(1, ids.shape[1] - 1):
        masked = ids.index_fill(1, torch.tensor(place), tokenizer.mask_token_id)
        expected += model(masked).logits[0, place].log_softmax(0)[ids[0, place]].item()
    run = transfer(folder, tmp_path / "run", task="pairs", data=tmp_path / "p.txt")
    assert records(run)[0]["good"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "a\nb\nc\n", "line 3: this sentence has no partner"),
        ("p.csv", "sentence_good,sentence_bad\na,b\nc, \n", "line 3: sentence_bad is empty"),
        ("p.jsonl", '{"sentence_good": "a"}', "line 1 has no column 'sentence_bad'"),
        ("p.csv", "good,bad\nzz a,zz b\n", "1 of .*1 .*'zz a'"),
    ],
)
def test_bad_pairs(name, content, message, tmp_path, pretrained):
    (tmp_path / name).write_text(content)
    with pytest.raises(TiltError, match=message):
        evaluate_run(pretrained(), tmp_path / name, task="pairs")


def test_the_named_pairs(shared_data):
    for name, count in (("blimp", 67_000), ("zorro", 46_000)):
        shared_data(name)
        result = pairs.read_pairs(name, ReadOptions())[1]
        assert len(result) == count
    assert result[0][1:] == ("look at this purple thing .", "look at this purple things .")


def test_named_pairs_are_downloaded_and_checked(hub, monkeypatch):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("Zorro-687/sentences/babyberta/verbs.txt", "he run\nhe runs\n")
    hub.put("model", "ada/files", {"z.zip": content.getvalue()})
    monkeypatch.delenv("TILT_HF_DATA", raising=False)
    named = replace(pairs.NAMED_PAIRS["zorro"], archive=f"{hub.url}/ada/files/resolve/main/z.zip")
    monkeypatch.setitem(pairs.NAMED_PAIRS, "zorro", named)
    with pytest.raises(TiltError, match="does not hold the published zorro"):
        pairs.read_pairs("zorro", ReadOptions())
    expected = [("verbs", "he runs", "he run")]
    monkeypatch.setitem(pairs.NAMED_PAIRS, "zorro", replace(named, sha256=value_digest(expected)))
    assert pairs.read_pairs("zorro", ReadOptions())[1] == expected


def test_retrieval_is_the_plain_one(tmp_path):
    folder = save_decoder("llama", tmp_path / "m", 256)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    run = transfer(folder, tmp_path / "run", task="retrieval", num_examples=3)
    scores = np.array(
        [plain_log_probabilities(model, row) for row in repeated_rows(tokenizer, 3).tolist()]
    )
    assert run.metrics["test_copy_gain"] == pytest.approx(
        scores[:, 33:].mean() - scores[:, 1:32].mean(), abs=1e-5
    )
    task = Retrieval("lists", tokenizer, 3)
    ids, positions = task._text(*[task.lists[0][:5]] * 2)
    nouns = re.fullmatch(r".*words: (.*)\. After .* again: \1\.", tokenizer.decode(ids))[1].split(
        ", "
    )
    assert [
        tokenizer.decode([ids[p] for p in noun_positions]).split() for noun_positions in positions
    ] == [nouns[1:]] * 2
    assert records(run)[0]["repeated_list"] == pytest.approx(
        -plain_log_probabilities(model, ids)[np.array(positions[1]) - 1].sum()
    )


@pytest.mark.slow
def test_the_harness_gives_the_same_numbers(tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    short = save_decoder("gpt2", tmp_path / "short")
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts(20)]
    nats = -sum(HFLM(str(short), device="cpu").loglikelihood_rolling(requests))
    result = evaluate_run(short, write_documents(tmp_path / "t.jsonl", texts(20)), task="lm")
    assert result["test_tokens"] > 20 * 32  # so documents are longer than the context
    assert result["test_bits_per_byte"] == pytest.approx(
        nats / np.log(2) / len("".join(texts(20)).encode()), rel=1e-6
    )

    sizes = ["--num_sentences=10", "--num_held_out=12"]
    assert (
        main(["export", "nilm", "--format=lm-eval", f"--output_dir={tmp_path / 'made'}", *sizes])
        == 0
    )
    manager = TaskManager(
        include_path=str((tmp_path / "made").rename(tmp_path / "tasks")), include_defaults=False
    )
    model = save_decoder("llama", tmp_path / "long", 1024)
    for shots, data, task in (
        (0, "median", "median"),
        (3, "palindrome_hard", "palindrome_hard"),
        (2, "anagram_hard", "anagram_hard_long"),
    ):
        theirs = simple_evaluate(
            HFLM(str(model), device="cpu"),
            tasks=[f"nilm_{task}"],
            num_fewshot=shots,
            task_manager=manager,
        )
        run = transfer(
            model, tmp_path / task, task="prompt", data=data, shots=shots, num_examples=12
        )
        split = "test_long" if task.endswith("long") else "test"
        assert run.metrics[f"{split}_accuracy"] == theirs["results"][f"nilm_{task}"]["acc,none"]
        lines = (run.output_dir / f"{split}_predictions.jsonl").read_text().splitlines()
        expected = [
            [response[0] for response in sample["filtered_resps"]]
            for sample in theirs["samples"][f"nilm_{task}"]
        ]
        np.testing.assert_allclose(
            [json.loads(line)["log_probabilities"] for line in lines], expected, atol=1e-3
        )


def test_every_row_of_one_file_is_scored_whatever_the_shots(tmp_path):
    rows = "".join(f"cat {number},{'yes' if number % 2 else 'no'}\n" for number in range(20))
    (tmp_path / "t.csv").write_text(f"text,label\n{rows}")
    model = save_decoder("gpt2", tmp_path / "m", 128)
    for shots in (0, 2):
        result = evaluate_run(model, tmp_path / "t.csv", task="prompt", shots=shots)
        assert result["test_examples"] == 20


def test_a_command_keeps_a_rate_that_is_the_default_without_lora():
    given = {"model": "bert-base-uncased", "task": "classify", "data": "parity"}
    usual = TransferConfig.preview(**given)
    rates = {"learning_rate": usual.learning_rate, "learning_rates": usual.learning_rates}
    command = command_for(TransferConfig.preview(**given, **rates, lora=True))
    assert "--lora" in command
    assert any(word.startswith("--learning_rate") for word in command)


@pytest.mark.parametrize("splits_words", [True, False])
def test_answers_have_the_ids_of_tokenizing_each_whole_text(splits_words):
    """Without a pre-tokenizer, a token may span the end of the prompt."""
    generator = random.Random(0)
    prompts = ["".join(generator.choices("ab :", k=8)) + ":" for _ in range(200)]
    answers = ["a", "ab", "b a", "bb"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=splits_words)
    whole = [[f"{prompt} {answer}" for answer in answers] for prompt in prompts]
    backend.train_from_iterator(whole, trainers.BpeTrainer(vocab_size=40, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    result = encode_with_answers(tokenizer, prompts, answers)
    for strings, (ids, added) in zip(whole, result, strict=True):
        assert [ids + rest for rest in added] == tokenizer(strings).input_ids


def test_an_answer_that_joins_the_prompts_last_token_is_scored_as_the_whole_string(tmp_path):
    folder = save_decoder("gpt2", tmp_path / "model", 64)
    model = AutoModelForCausalLM.from_pretrained(folder)
    pieces = ["<s>", *"Answer:\n Ba0123456789", ": ", ": A"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [(":", " "), (": ", "A")]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save_pretrained(folder)
    rows = [{"text": str(number), "label": "AB"[number % 2]} for number in range(6)]
    run = transfer(folder, tmp_path / "run", task="prompt", data=Dataset.from_list(rows))
    for row, record in zip(rows, records(run), strict=True):
        strings = tokenizer([f"{row['text']}\nAnswer: {label}" for label in "AB"]).input_ids
        first, second = (plain_log_probabilities(model, ids).sum() for ids in strings)
        assert np.diff(record["log_probabilities"]) == pytest.approx(second - first, abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
def test_weights_that_were_saved_from_a_compiled_model_load(kind, tmp_path):
    plain = save_decoder(kind, tmp_path / "plain")
    compiled = shutil.copytree(plain, tmp_path / "compiled")
    renamed = {f"_orig_mod.{name}": tensor for name, tensor in weights(plain).items()}
    save_file(renamed, compiled / "model.safetensors")
    data = write_documents(tmp_path / "a.jsonl", texts(5, seed=1))
    run = transfer(compiled, tmp_path / "run", task="lm_score", data=data)
    assert run.metrics == evaluate_run(plain, data, task="lm")
    assert_same_weights(run.output_dir, plain)
    settings = MICRO | {"max_steps": 1, "keep_weights": True, "validation_sentences": 3}
    for start in (plain, compiled):
        pretrain("zipf", start / "more", architecture=start, lengths=3, vocab_size=9, **settings)
    assert_same_weights(plain / "more", compiled / "more")


def test_a_prompt_that_does_not_fit(tmp_path):
    with pytest.raises(TiltError, match="tokens.*shots"):
        evaluate_run(
            save_decoder("gpt2", tmp_path / "m"), "parity", task="prompt", shots=5, num_examples=2
        )


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_lora_saves_only_the_adapter_and_resumes(kind, tmp_path, monkeypatch):
    base = save_stock_model(kind, tmp_path / "base")
    settings = MICRO | {
        "task": "classify",
        "data": "parity",
        "train_size": 32,
        "lora": True,
        "save_steps": 5,
    }
    with interrupted_after(5):
        transfer(base, tmp_path / "cut", **settings)
    cut, run = (transfer(base, tmp_path / name, **settings) for name in ("cut", "whole"))
    files = {path.name: path.read_bytes() for path in run.output_dir.glob("*.safetensors")}
    assert files == {
        "adapter_model.safetensors": (cut.output_dir / "adapter_model.safetensors").read_bytes()
    }
    assert evaluate_run(run) == pytest.approx(run.metrics, abs=1e-9)

    monkeypatch.chdir(run.output_dir)
    exec(
        re.search("```python\n(.*?)```", (run.output_dir / "README.md").read_text(), re.S)[1],
        scope := {},
    )
    inputs = scope["tokenizer"]("a b b a", return_tensors="pt")
    torch.testing.assert_close(load_lora_model(run.output_dir)(**inputs).logits, scope["logits"])
    assert any(p.any() for name, p in scope["model"].named_parameters() if "lora_B" in name)


def test_inspect_finds_a_head_that_was_built_by_hand(tmp_path):
    """Head 1 of layer 1 is made to look one place back, and head 0 to add nothing."""
    folder = save_decoder("gpt2", tmp_path / "m", 128)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        angles = torch.arange(128.0)[:, None] * torch.tensor([2.2, 0.9, 0.31, 0.05])
        model.transformer.wpe.weight.copy_(
            1e3 * torch.cat([angles.cos(), angles.sin(), -angles.cos(), -angles.sin()], 1)
        )
        attention, step = model.transformer.h[1].attn, angles[1]
        back = torch.cat(
            [
                torch.cat([step.cos().diag(), -step.sin().diag()], 1),
                torch.cat([step.sin().diag(), step.cos().diag()], 1),
            ]
        )
        attention.c_attn.weight[:, 8:16] = attention.c_attn.weight[:, 24:32] = 0
        attention.c_attn.weight[:8, 8:16], attention.c_attn.weight[:8, 24:32] = (
            10 * back,
            10 * torch.eye(8),
        )
        attention.c_proj.weight[:8] = 0
    model.save_pretrained(folder)
    assert (
        "previous token: head 1.1 puts 100%"
        in cli("inspect", folder, "--output_dir", tmp_path / "out").stdout
    )
    result = json.loads((tmp_path / "out/heads.json").read_text())
    assert [head["loss_without"] == result["loss"] for head in result["heads"]] == [
        False,
        False,
        True,
        False,
    ]
    assert max(head["induction"] for head in result["heads"]) < 0.2


@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_inspect_a_pretraining_run(objective, tmp_path, pretrained):
    assert (
        main(
            ["inspect", str(pretrained(objective=objective).output_dir), f"--output_dir={tmp_path}"]
        )
        == 0
    )
    result = json.loads((tmp_path / "heads.json").read_text())
    assert (result["loss_measured_on"], len(result["heads"])) == ("its own source", 4)
    assert all(0 < head["partner"] < 1 for head in result["heads"])
    assert main(["inspect", str(pretrained("lstm").output_dir), f"--output_dir={tmp_path}"]) == 2


def test_a_tokenizer_that_adds_spaces_and_an_end_token(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", *string.ascii_letters, *string.digits, *",.:?\n"]
    backend = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, [], unk_token="<unk>")
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    lists = Retrieval("lists", tokenizer, 1)
    text = tokenizer.decode(lists._text(*[lists.lists[0][:5]] * 2)[0][1:])
    assert re.fullmatch(r"She[a-z ]+: (\w+, ){4}\w+\. After[a-z ]+: (\w+, ){4}\w+\.", text)

    folder = save_decoder("llama", tmp_path / "m", 256)
    settings = TransferConfig.preview(task="prompt", data="parity", num_examples=1)
    queries = Prompting(
        load_target(settings), settings, adapter_for(AutoConfig.from_pretrained(folder)), tokenizer
    ).queries["test"]
    assert [(ids[0], tokenizer.decode(ids[first:]).strip()) for ids, first in queries] == [
        (1, "no"),
        (1, "yes"),
    ]

    tokenizer.save_pretrained(tmp_path / "other")
    transfer(folder, tmp_path / "run", task="retrieval", num_examples=1, tokenizer=folder)
    with pytest.raises(TiltError, match="has a tokenizer of its own, and .* gives other ids"):
        evaluate_run(folder, task="retrieval", tokenizer=tmp_path / "other")
    folder = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(TiltError, match="checkpoint_sha256"):
        transfer(
            folder, tmp_path / "run", task="retrieval", num_examples=1, tokenizer=tmp_path / "other"
        )
