"""Each head's share of attention on three patterns, and the model's loss with the head removed."""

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

_ROWS, _ROW_TOKENS = 8, 128  # of each kind of input
_OUTPUT_LAYER = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|out_lin|output|Wo|wo)$")
_FILES = ("heads.csv", "heads.json", "heads.png", "heads.pdf", "attention.png", "attention.pdf")


@dataclass(frozen=True)
class PatternRow:
    """A row of ids, and for each position the one that the pattern looks at, or -1."""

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
    """Write the table and the figures, and return a summary."""
    folder = Path(output_dir).expanduser()
    for name in _FILES if not (folder / "heads.json").is_file() else ():
        require(
            not (folder / name).exists(), f"{folder / name} exists already. Use another output_dir."
        )
    checkpoint = Checkpoint.open(os.fspath(model), revision, trust_code=trust_code)
    place = checkpoint.folder or locate_checkpoint(os.fspath(model))
    network, tokenizer = load_language_model(place), checkpoint.tokenizer()
    adapter, projections = adapter_for(network.config), _output_projections(network)
    require(projections, f"{checkpoint.name} has no attention heads that tilt_hf can find.")
    require(
        (adapter.max_positions or _ROW_TOKENS) > 2 * RUN_LENGTH,
        f"Inspecting needs {2 * RUN_LENGTH + 1} positions, but this model has "
        f"{adapter.max_positions}.",
    )
    network.to("cuda" if usable_gpus() else "cpu")

    repeated = repeated_rows(tokenizer, _ROWS)
    run = RunFolder(place)
    own = _own_sentences(run, adapter, tokenizer, trust_code)
    probes = _repetition_probes(repeated.tolist())
    paired = [probe for probe in own if max(probe.looks_at) >= 0]
    probes["partner"] = paired or _bracket_probes(tokenizer)
    rows, measured_on = _text_rows(run, data, encoding, tokenizer, adapter.max_positions)
    if not rows:
        rows = [probe.ids for probe in own] or repeated.tolist()
        measured_on = "its own source" if own else "random tokens, shown twice"

    def losses() -> dict[str, float]:
        if adapter.is_bidirectional:
            queries = [(row, list(range(1, len(row), 7))) for row in rows]
            return {
                "loss": -float(
                    np.concatenate(pseudo_scores(network, queries, tokenizer.mask_token_id)).mean()
                )
            }
        gain = copy_gain(network, repeated)
        loss = -np.concatenate(causal_scores(network, list(map(Query, rows)))).mean()
        return {"loss": float(loss), "copy_gain": gain}

    whole, heads, table = losses(), network.config.num_attention_heads, []
    for layer, projection in enumerate(projections):
        for head in range(heads):
            with _removed(projection, head, heads):
                table.append(
                    {"layer": layer, "head": head}
                    | {f"{k}_without": v for k, v in losses().items()}
                )
    frame, examples = pd.DataFrame(table), []
    with quiet_transformers():
        adapter.expose_attention(network)
    for name, own_probes in probes.items():
        if own_probes:
            shares, maps = _attention(network, own_probes, len(projections))
            frame[name] = shares.ravel()
            layer, head = divmod(int(shares.argmax()), heads)
            tokens = [tokenizer.decode([i]).strip() for i in own_probes[0].ids]
            examples.append(
                AttentionExample(name, layer, head, float(shares.max()), maps[layer, head], tokens)
            )

    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        facts = {"model": checkpoint.name, "loss_measured_on": measured_on} | whole
        write_json(folder / "heads.json", facts | {"heads": frame.to_dict("records")})
        write_text(folder / "heads.csv", frame.to_csv(index=False))
        draw_heads(frame, whole, folder)
        draw_maps(examples, folder)
    worst = frame.loc[frame["loss_without"].idxmax()]
    lines = [
        f"{one.pattern.replace('_', ' ')}: head {one.layer}.{one.head} puts {one.share:.0%} of its "
        "attention there"
        for one in examples
    ]
    lines.append(
        f"The loss on {measured_on} is {whole['loss']:.3f}, and {worst['loss_without']:.3f} "
        "without "
        f"head {worst['layer']:.0f}.{worst['head']:.0f}, which matters most."
    )
    return "\n".join([*lines, f"The table and the figures are in {folder}"])


def _output_projections(model: PreTrainedModel) -> list[torch.nn.Module]:
    """In each attention layer, the module that takes the heads' outputs side by side."""
    found: dict[str, torch.nn.Module] = {}
    for name, block in model.base_model.named_modules():
        if "Attention" in type(block).__name__:
            for inner, module in block.named_modules():
                if _OUTPUT_LAYER.search(inner) and type(module).__name__ in ("Linear", "Conv1D"):
                    found[f"{name}.{inner}"] = module
    return list(found.values())


@contextmanager
def _removed(projection: torch.nn.Module, head: int, heads: int) -> Iterator[None]:
    def silence(_: object, given: tuple[torch.Tensor, ...]) -> torch.Tensor:
        by_head = given[0].unflatten(-1, (heads, -1)).clone()
        by_head[..., head, :] = 0
        return by_head.flatten(-2)

    with projection.register_forward_pre_hook(silence):
        yield


@torch.no_grad()
def _attention(
    model: PreTrainedModel, probes: list[PatternRow], layers: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean share as [layers, heads], and the first row's maps."""
    shares = []
    maps: list[NDArray[np.float64]] = []
    for probe in probes:
        given = model.base_model(
            torch.tensor([probe.ids], device=model.device), output_attentions=True
        )
        weights = [layer for layer in given.attentions or () if layer is not None]
        require(
            len(weights) == layers,
            f"A {model.config.model_type} model does not show its attention.",
        )
        table, looks_at = torch.cat(weights).float().cpu().numpy(), np.array(probe.looks_at)
        asking = np.flatnonzero(looks_at >= 0)
        shares.append(table[:, :, asking, looks_at[asking]])
        maps = maps or [table]
    return np.concatenate(shares, 2).mean(2), maps[0]


def _repetition_probes(rows: list[list[int]]) -> dict[str, list[PatternRow]]:
    """Induction looks from a repeated token to the one after its first occurrence."""
    induction = [-1] * (RUN_LENGTH + 1) + list(range(2, RUN_LENGTH + 2))
    return {
        "previous_token": [PatternRow(row, [-1, -1, *range(1, 2 * RUN_LENGTH)]) for row in rows],
        "induction": [PatternRow(row, induction) for row in rows],
    }


def _partner_probe(ids: list[int], partners: list[int], start: int) -> PatternRow:
    """The token before a closing one predicts it, so that token looks for the partner."""
    looks_at = [-1] * (len(ids) + 1)
    for place, partner in enumerate(partners):
        if 0 <= partner < place - 1:  # next to each other, it would only look at itself
            looks_at[place] = partner + 1
    return PatternRow([start, *ids], looks_at)


def _bracket_probes(tokenizer: PreTrainedTokenizerBase) -> list[PatternRow]:
    pieces = plain_ids(tokenizer, [f" {mark}" for mark in "()[]{}"])
    if any(tokenizer.unk_token_id in ids for ids in pieces):
        return []
    marks, dice, probes = [ids[-1] for ids in pieces], Dice.seeded(0, "brackets"), []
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
                place, kind = opened.pop()
                ids.append(marks[2 * kind + 1])
                partners.append(place)
        probes.append(_partner_probe(ids, partners, start_id(tokenizer)))
    return probes


def _own_sentences(
    run: RunFolder, adapter: ModelAdapter, tokenizer: PreTrainedTokenizerBase, trust_code: bool
) -> list[PatternRow]:
    """Held-out sentences of a pretraining run that read its source word by word."""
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
    """The starts of some held-out documents of `data`, or of the text that a run was trained on."""
    settings = run.record()["settings"] if run.is_started and data is None else {}
    is_own = "task" in settings and task_for_settings(settings).data_format in (TEXT, DOCUMENTS)
    if data is None and not is_own:
        return [], ""
    settings = settings if data is None else settings | dict.fromkeys(SPLIT_SETTINGS)
    options = ReadOptions.of(
        SimpleNamespace(**settings | ({"encoding": encoding} if encoding else {}))
    )
    text, rows = TextReader.find(data or settings["data"], options), []
    documents = Store(text, Purpose.TRAINING if is_own else Purpose.SCORING).packed()
    length = min(_ROW_TOKENS, positions or _ROW_TOKENS)
    for passage in documents.rows.get("validation") or documents.rows["test"]:
        [ids] = plain_ids(tokenizer, [passage.text[: 20 * length]])
        rows.append([start_id(tokenizer), *ids][:length])
        if sum(map(len, rows)) >= _ROWS * _ROW_TOKENS:
            break
    return rows, text.source.name
