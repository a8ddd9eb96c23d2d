"""Language modelling on whole documents: trained in packed rows, and scored in bits per byte."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tilt_hf.data.batches import Batch
from tilt_hf.data.documents.store import Documents, TextSource
from tilt_hf.data.documents.subwords import tokenized, tokenizer_digest, trained_bpe
from tilt_hf.data.files.splits import Splits
from tilt_hf.errors import require
from tilt_hf.families import Family
from tilt_hf.models import TiltForCausalLM
from tilt_hf.notes import note
from tilt_hf.settings.transferring import BPE, TransferSettings
from tilt_hf.tasks.likelihood import causal_scores, windows
from tilt_hf.tasks.task import Record, SavedRun, Task
from tilt_hf.tokens import IGNORE, SPLITS, Ints, Ragged

_LONGEST_CONTEXT = 4096  # by default, whatever the model allows
_WINDOWS = 4096  # that are listed at once


class PackedText(Task):
    """A training example is a row of the documents end to end. A held-out one is a document."""

    model_class = TiltForCausalLM
    auto_class = AutoModelForCausalLM
    is_lm = True
    added_tokens = 0

    def __init__(
        self,
        documents: Documents,
        splits: list[str],
        tokenizer: Any,
        family: Family,
        settings: TransferSettings,
        run: SavedRun | None = None,
    ) -> None:
        self.family, self.context = family, _context(settings, family)
        self.documents, most = documents, settings.train_tokens
        self.ids = {
            s: tokenized(documents, s, tokenizer, most if s == "train" else None) for s in splits
        }
        if count := settings.num_examples:
            self.ids |= {
                s: Ragged(ids.values, ids.offsets[: count + 1])
                for s, ids in self.ids.items()
                if s != "train"
            }
        lengths: dict[str, Ints] = {split: ids.lengths - 1 for split, ids in self.ids.items()}
        used = {split: len(ids) for split, ids in self.ids.items()}
        if "train" in splits:
            self.stream = self.ids["train"].values[:most]
            require(
                len(self.stream) >= (most or 0),
                f"train_tokens is {most or 0:,}, but the training split has {len(self.stream):,}.",
            )
            used["train"] = int(np.searchsorted(self.ids["train"].offsets, len(self.stream)))
            starts = np.arange(0, len(self.stream) - 1, self.context)
            lengths["train"] = np.minimum(self.context, len(self.stream) - starts)
        identity = documents.identity | {"tokenizer_sha256": tokenizer_digest(tokenizer)}
        super().__init__(tokenizer, identity, lengths)
        fingerprints = {s: documents.fingerprints(s)[:count] for s, count in used.items()}
        self.check_overlap(Splits({}, identity, fingerprints, documents.held_out_files), run)

    @property
    def longest(self) -> int:
        return self.context

    @classmethod
    def load(cls, settings: TransferSettings, family: Family, tokenizer: Any) -> Self:
        documents = Documents(text_source(settings))
        for split in SPLITS:
            require(
                split in documents.splits,
                f"{settings.data} has no {split} file. Give all three, or one file to be split.",
            )
        if settings.tokenizer == BPE:
            tokenizer = trained_bpe(documents, int(settings.vocab_size or 0))
        return cls(documents, list(SPLITS), tokenizer, family, settings)

    @classmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        own, settings = run.results["data"], run.settings
        whole = replace(settings, num_examples=None, num_documents=None)  # for other data
        source = text_source(settings if data is None else whole, data)
        documents = Documents(source, as_test=data is not None or "train" not in own["sha256"])
        if data is not None and sum(own["examples"].values()) == documents.identity["examples"].get(
            "test"
        ):
            divided = Documents(source)  # this may be the run's own file, under another name
            documents = divided if divided.identity["sha256"] == own["sha256"] else documents
        require(
            data or documents.identity["sha256"] == own["sha256"],
            f"{run.settings.data} has changed since this run. Restore it, or give other --data.",
        )
        settings = settings if documents.identity["sha256"] == own["sha256"] else whole
        settings = replace(settings, pack_length=run.results["metrics"]["context_length"])
        return cls(documents, _held_out(documents), run.tokenizer, run.family, settings, run)

    def collate(self, split: str, rows: Ints) -> Batch:
        places = rows[:, None] * self.context + np.arange(self.context)
        mask = torch.from_numpy(places < len(self.stream))
        ids = torch.from_numpy(self.stream[places.clip(max=len(self.stream) - 1)].astype(np.int64))
        labels = ids.masked_fill(~mask, IGNORE)
        labels[:, 0] = IGNORE
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    def training_batch(self, model: Any, rows: Ints) -> dict[str, Any]:
        return self.family.lm_inputs(model, self.collate("train", rows))

    def loss(self, model: Any, forward: Any, inputs: dict[str, Any], count: Any) -> Any:
        return self.family.lm_loss(model, forward, inputs, count)

    def spent(self, tokens: int) -> dict[str, int]:
        distinct = min(tokens, len(self.stream))  # an epoch visits every row before any repeats
        counts = {"distinct_tokens": distinct, "repeated_tokens": tokens - distinct}
        return counts | {"training_rows": len(self.lengths["train"])}

    def records(self, model: Any, split: str) -> list[Record]:
        ids = self.ids[split]
        losses, counts = np.zeros(len(ids)), np.zeros(len(ids), int)
        listed = (
            (row, query)
            for row in range(len(ids))
            for query in windows(
                ids.values[ids.offsets[row] : ids.offsets[row + 1]].tolist(), self.context
            )
        )
        while part := list(islice(listed, _WINDOWS)):
            for (row, _), scores in zip(
                part, causal_scores(model, [q for _, q in part]), strict=True
            ):
                losses[row] -= scores.sum()
                counts[row] += len(scores)
        columns = zip(
            losses.tolist(),
            counts.tolist(),
            self.documents.bytes(split)[: len(ids)].tolist(),
            strict=True,
        )
        return [{"loss": loss, "tokens": tokens, "bytes": size} for loss, tokens, size in columns]

    def metrics(self, split: str, records: list[Record]) -> dict[str, Any]:
        nats = math.fsum(record["loss"] for record in records)
        tokens, size = (sum(record[name] for record in records) for name in ("tokens", "bytes"))
        return {
            "bits_per_byte": nats / math.log(2) / size,
            "loss": nats / tokens,
            "perplexity": math.inf if nats / tokens > 700 else math.exp(nats / tokens),
            "tokens": tokens,
            "bytes": size,
        }

    def facts(self) -> dict[str, Any]:
        return {"tokenizer_size": len(self.tokenizer), "context_length": self.context}


class ScoredText(PackedText):
    """The same scores of a model as it is."""

    @classmethod
    def load(cls, settings: TransferSettings, family: Family, tokenizer: Any) -> Self:
        source = text_source(settings)
        if source.hub:
            note(
                f"This scores the split {source.hub.split} of {source.name}. For another split, "
                "download it and give its file."
            )
        documents = Documents(source, as_test=True)
        return cls(documents, _held_out(documents), tokenizer, family, settings)


def text_source(settings: TransferSettings, data: str | None = None) -> TextSource:
    return TextSource.find(
        data or str(settings.data), settings.text_column, settings.encoding, settings.num_documents
    )


def _held_out(documents: Documents) -> list[str]:
    splits = [split for split in documents.splits if split != "train"]
    require(
        splits,
        f"{documents.identity['name']} has no file with 'valid', 'dev' or 'test' in its name.",
    )
    return splits


def _context(settings: TransferSettings, family: Family) -> int:
    positions = family.max_positions
    if settings.pack_length is None:
        if (positions or math.inf) > _LONGEST_CONTEXT:
            note(f"The context is {_LONGEST_CONTEXT:,} tokens. Set another with --pack_length.")
        return min(positions or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    require(
        settings.pack_length <= (positions or math.inf),
        f"pack_length is {settings.pack_length:,}, but this model has {positions or 0:,} "
        "positions.",
    )
    return settings.pack_length
