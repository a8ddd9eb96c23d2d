"""This module implements `tilt-hf inspect`, which measures what each attention head does.

It measures how much of a head's attention follows each of three patterns (previous token, induction
and matching bracket), and the model's loss when that head is removed.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, adapter_for
from tilt_hf.config.data_options import SPLIT_SETTINGS
from tilt_hf.config.tasks import DOCUMENTS, TEXT
from tilt_hf.config.transfer import task_for_settings
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.store import Purpose, Store
from tilt_hf.data.tokenizers import plain_ids, start_id
from tilt_hf.errors import require
from tilt_hf.hub.pull import locate_checkpoint
from tilt_hf.inspection.head_plots import AttentionExample, draw_heads, draw_maps
from tilt_hf.runs import RunFolder
from tilt_hf.seeding import Dice
from tilt_hf.storage import write_json, write_text, writing_to
from tilt_hf.tasks.likelihood import Query, causal_scores, pseudo_scores
from tilt_hf.tasks.retrieval import RUN_LENGTH, copy_gain, repeated_rows
from tilt_hf.training.bodies.loading import Checkpoint, load_language_model, quiet_transformers
from tilt_hf.training.devices import usable_gpus
from tilt_hf.training.evaluating import pretraining_data, require_trusted

_ROWS = 8  # the number of rows of each kind of input
_ROW_TOKENS = 128  # the maximum length of a row of text
_OUTPUT_LAYER = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|out_lin|output|Wo|wo)$")
_FILES = ("heads.csv", "heads.json", "heads.png", "heads.pdf", "attention.png", "attention.pdf")


@dataclass(frozen=True)
class PatternRow:
    """A test input for attention heads, with the position that each token should attend to.

    For example, to find previous-token heads, `looks_at[i]` is `i - 1`. It is -1 for the tokens
    that are not scored.
    """

    ids: list[int]
    looks_at: list[int]


def inspect_heads(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    data: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    trust_code: bool = False,
) -> str:
    """Measure a model's attention heads, save a table and figures, and return a text summary."""
    folder = Path(output_dir).expanduser()
    if not (folder / "heads.json").is_file():
        for name in _FILES:
            require(
                not (folder / name).exists(),
                f"{folder / name} exists already and would be overwritten. Use another output_dir.",
            )
    checkpoint = Checkpoint.open(os.fspath(model), revision, trust_code=trust_code)
    model_folder = checkpoint.folder or locate_checkpoint(os.fspath(model))
    network = load_language_model(model_folder)
    tokenizer = checkpoint.tokenizer()
    adapter = adapter_for(network.config)
    projections = _output_projections(network)
    require(
        projections,
        f"{checkpoint.name} has no attention heads that tilt_hf can find, so it cannot be "
        "inspected. Use a Transformer model.",
    )
    require(
        (adapter.max_positions or _ROW_TOKENS) > 2 * RUN_LENGTH,
        f"Inspecting attention heads needs inputs of {2 * RUN_LENGTH + 1} tokens, but this "
        f"model accepts at most {adapter.max_positions}.",
    )
    network.to("cuda" if usable_gpus() else "cpu")

    repeated = repeated_rows(tokenizer, _ROWS)
    run = RunFolder(model_folder)
    source_sentences = _source_sentences(run, adapter, tokenizer, trust_code)
    probes = _repetition_probes(repeated.tolist())
    paired = [probe for probe in source_sentences if max(probe.looks_at) >= 0]
    probes["partner"] = paired or _bracket_probes(tokenizer)
    rows, measured_on = _text_rows(run, data, encoding, tokenizer, adapter.max_positions)
    if not rows:
        rows = [probe.ids for probe in source_sentences] or repeated.tolist()
        measured_on = "its own source" if source_sentences else "random tokens, shown twice"

    def measure_losses() -> dict[str, float]:
        if adapter.is_bidirectional:
            queries = [(row, list(range(1, len(row), 7))) for row in rows]
            scores = pseudo_scores(network, queries, tokenizer.mask_token_id)
            return {"loss": -float(np.concatenate(scores).mean())}
        gain = copy_gain(network, repeated)
        loss = -np.concatenate(causal_scores(network, list(map(Query, rows)))).mean()
        return {"loss": float(loss), "copy_gain": gain}

    baseline = measure_losses()
    heads = network.config.num_attention_heads
    table = []
    for layer, projection in enumerate(projections):
        for head in range(heads):
            with _remove_head(projection, head, heads):
                table.append(
                    {"layer": layer, "head": head}
                    | {f"{k}_without": v for k, v in measure_losses().items()}
                )
    frame = pd.DataFrame(table)
    examples = []
    with quiet_transformers():
        adapter.expose_attention(network)
    for name, pattern_rows in probes.items():
        if pattern_rows:
            shares, maps = _measure_attention(network, pattern_rows, len(projections))
            frame[name] = shares.ravel()
            layer, head = divmod(int(shares.argmax()), heads)
            tokens = [tokenizer.decode([i]).strip() for i in pattern_rows[0].ids]
            examples.append(
                AttentionExample(name, layer, head, float(shares.max()), maps[layer, head], tokens)
            )

    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        facts = {"model": checkpoint.name, "loss_measured_on": measured_on} | baseline
        write_json(folder / "heads.json", facts | {"heads": frame.to_dict("records")})
        write_text(folder / "heads.csv", frame.to_csv(index=False))
        draw_heads(frame, baseline, folder)
        draw_maps(examples, folder)
    worst = frame.loc[frame["loss_without"].idxmax()]
    lines = [
        f"{example.pattern.replace('_', ' ')}: head {example.layer}.{example.head} puts "
        f"{example.share:.0%} of its "
        "attention on this pattern."
        for example in examples
    ]
    lines.append(
        f"The loss on {measured_on} is {baseline['loss']:.3f}. It is highest, at "
        f"{worst['loss_without']:.3f}, when head {worst['layer']:.0f}.{worst['head']:.0f} is "
        "removed. Heads are numbered as layer.head, from 0."
    )
    return "\n".join([*lines, f"The table and the figures are in {folder}"])


def _output_projections(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return each attention layer's output projection, whose input is the concatenated heads."""
    projections: dict[str, torch.nn.Module] = {}
    for name, block in model.base_model.named_modules():
        if "Attention" in type(block).__name__:
            for inner, module in block.named_modules():
                if _OUTPUT_LAYER.search(inner) and type(module).__name__ in ("Linear", "Conv1D"):
                    projections[f"{name}.{inner}"] = module
    return list(projections.values())


@contextmanager
def _remove_head(projection: torch.nn.Module, head: int, heads: int) -> Iterator[None]:
    def silence(_: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        by_head = arguments[0].unflatten(-1, (heads, -1)).clone()
        by_head[..., head, :] = 0
        return by_head.flatten(-2)

    with projection.register_forward_pre_hook(silence):
        yield


@torch.no_grad()
def _measure_attention(
    model: PreTrainedModel, probes: list[PatternRow], layers: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return how much attention each head pays to the positions that the test inputs expect.

    The result is the mean over `probes` as [layers, heads], followed by the full attention weights
    on the first input.
    """
    shares = []
    maps: list[NDArray[np.float64]] = []
    for probe in probes:
        output = model.base_model(
            torch.tensor([probe.ids], device=model.device), output_attentions=True
        )
        weights = [layer for layer in output.attentions or () if layer is not None]
        require(
            len(weights) == layers,
            f"A {model.config.model_type} model does not return the attention weights of every "
            "layer, so its heads cannot be inspected.",
        )
        table = torch.cat(weights).float().cpu().numpy()
        looks_at = np.array(probe.looks_at)
        queries = np.flatnonzero(looks_at >= 0)
        shares.append(table[:, :, queries, looks_at[queries]])
        maps = maps or [table]
    return np.concatenate(shares, 2).mean(2), maps[0]


def _repetition_probes(rows: list[list[int]]) -> dict[str, list[PatternRow]]:
    """Return test inputs that detect previous-token heads and induction heads.

    An induction head attends from a repeated token to the token after its first occurrence.
    """
    induction = [-1] * (RUN_LENGTH + 1) + list(range(2, RUN_LENGTH + 2))
    return {
        "previous_token": [PatternRow(row, [-1, -1, *range(1, 2 * RUN_LENGTH)]) for row in rows],
        "induction": [PatternRow(row, induction) for row in rows],
    }


def _partner_probe(ids: list[int], partners: list[int], start: int) -> PatternRow:
    """Return a test input that detects heads which attend to the last unclosed bracket.

    The model predicts a closing bracket at the token before it, so that token is expected to attend
    to the matching opening bracket.
    """
    looks_at = [-1] * (len(ids) + 1)
    for position, partner in enumerate(partners):
        if 0 <= partner < position - 1:  # In an adjacent pair, it would attend to itself.
            looks_at[position] = partner + 1
    return PatternRow([start, *ids], looks_at)


def _bracket_probes(tokenizer: PreTrainedTokenizerBase) -> list[PatternRow]:
    pieces = plain_ids(tokenizer, [f" {mark}" for mark in "()[]{}"])
    if any(tokenizer.unk_token_id in ids for ids in pieces):
        return []
    marks = [ids[-1] for ids in pieces]
    dice = Dice.seeded(0, "brackets")
    probes = []
    for _ in range(_ROWS):
        ids: list[int] = []
        partners: list[int] = []
        opened: list[tuple[int, int]] = []
        while len(ids) < 24 or opened:
            if not opened or (len(ids) < 24 and dice.chance(0.5)):
                opened.append((len(ids), dice.between(0, 2)))
                ids.append(marks[2 * opened[-1][1]])
                partners.append(-1)
            else:
                position, kind = opened.pop()
                ids.append(marks[2 * kind + 1])
                partners.append(position)
        probes.append(_partner_probe(ids, partners, start_id(tokenizer)))
    return probes


def _source_sentences(
    run: RunFolder, adapter: ModelAdapter, tokenizer: PreTrainedTokenizerBase, trust_code: bool
) -> list[PatternRow]:
    """Return held-out sentences of the made-up language that a model was pretrained on.

    They are used to test which attention heads match brackets. The list is empty if the model was
    not pretrained on such a language, or if its tokenizer splits that language's words.
    """
    results = run.result().results if run.is_finished else {}
    if results.get("kind") != "pretrain" or results["source"]["kind"] != "language":
        return []
    require_trusted(run, trust_code)
    data = pretraining_data(run, results, adapter, tokenizer)
    sentences = data.source.validation
    pairs = zip(sentences.ids.tolist()[: 8 * _ROWS], sentences.partners.tolist(), strict=False)
    return (
        [_partner_probe(*pair, start_id(tokenizer)) for pair in pairs] if data.is_word_level else []
    )


def _text_rows(
    run: RunFolder,
    data: str | None,
    encoding: str | None,
    tokenizer: PreTrainedTokenizerBase,
    positions: int | None,
) -> tuple[list[list[int]], str]:
    """Return the first token ids of a few held-out documents, and the name of their dataset.

    The documents come from `data`, or by default from the text that the run was trained on.
    """
    settings = run.record()["settings"] if run.is_started and data is None else {}
    is_run_text = "task" in settings and task_for_settings(settings).data_format in (
        TEXT,
        DOCUMENTS,
    )
    if data is None and not is_run_text:
        return [], ""
    settings = settings if data is None else settings | dict.fromkeys(SPLIT_SETTINGS)
    options = ReadOptions.of(
        SimpleNamespace(**settings | ({"encoding": encoding} if encoding else {}))
    )
    text = TextReader.find(data or settings["data"], options)
    rows = []
    documents = Store(text, Purpose.TRAINING if is_run_text else Purpose.SCORING).packed()
    length = min(_ROW_TOKENS, positions or _ROW_TOKENS)
    for passage in documents.rows.get("validation") or documents.rows["test"]:
        [ids] = plain_ids(tokenizer, [passage.text[: 20 * length]])
        rows.append([start_id(tokenizer), *ids][:length])
        if sum(map(len, rows)) >= _ROWS * _ROW_TOKENS:
            break
    return rows, text.source.name
