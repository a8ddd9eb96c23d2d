"""A byte-level BPE of a corpus, and its documents as memory-mapped ids."""

import json
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tilt_hf.data.documents.store import Document, Documents
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import note
from tilt_hf.storage import cached_folder, file_digest, value_digest, write_json
from tilt_hf.tokens import Ragged

_END = "<|endoftext|>"
_SAMPLE = 50_000_000  # characters that a BPE is trained on
_BATCH = 500_000  # characters that are tokenised at once


def trained_bpe(documents: Documents, size: int) -> PreTrainedTokenizerFast:
    """Of the training split alone. Its one special token starts and ends a document."""
    require(size > 256, f"A byte-level BPE needs a vocab_size above 256, not {size}.")

    def texts() -> Iterator[str]:
        total = 0
        for _, text in documents.read("train"):
            yield text
            if (total := total + len(text)) > _SAMPLE:
                return

    def train(folder: Path) -> None:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        options: Any = {
            "special_tokens": [_END],
            "initial_alphabet": alphabet,
            "show_progress": False,
        }
        tokenizer.train_from_iterator(texts(), trainers.BpeTrainer(vocab_size=size, **options))
        tokenizer.save(str(folder / "tokenizer.json"))

    folder = cached_folder(
        "tokenizers", ["bpe", documents.identity["sha256"]["train"], size], train
    )
    return PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        bos_token=_END,
        eos_token=_END,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def start_id(tokenizer: Any) -> int:
    """What a text is scored after: the start token, or else the end token."""
    for name in ("bos", "eos", "cls"):
        if (found := getattr(tokenizer, f"{name}_token_id")) is not None:
            return found
    raise TiltError("This tokenizer has no start or end token, which a text is scored after.")


def plain_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """With no token added. Text that spells a special token stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return tokenizer(texts, return_attention_mask=False, **options)["input_ids"]


def tokenizer_digest(tokenizer: Any) -> str:
    """Of what decides the ids of a text."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    parts = [rules.get(name) for name in ("normalizer", "pre_tokenizer", "model")]
    return value_digest([parts, tokenizer.get_vocab(), start_id(tokenizer), tokenizer.eos_token_id])


def tokenized(documents: Documents, split: str, tokenizer: Any, most: int | None = None) -> Ragged:
    """Each document after the start token. In training it has the end token too, if that differs.

    With `most`, it stops after the batch of documents that brings it to so many tokens.
    """
    start, end = start_id(tokenizer), tokenizer.eos_token_id
    ending = [end] if split == "train" and end not in (None, start) else []

    def build(folder: Path) -> None:
        total, loses_spaces = 0, False
        with (folder / "ids").open("wb") as ids, (folder / "offsets").open("wb") as offsets:
            offsets.write(bytes(8))
            for batch in _batches(documents.read(split)):
                rows = plain_ids(tokenizer, [text for _, text in batch])
                loses_spaces |= _require_spelled(tokenizer, batch, rows)
                made = Ragged.from_rows([start, *row, *ending] for row in rows)
                ids.write(made.values.astype("<i4").tobytes())
                offsets.write((made.offsets[1:] + total).astype("<i8").tobytes())
                if (total := total + len(made.values)) >= (most or np.inf):
                    break
        write_json(folder / "facts.json", {"loses_spaces": loses_spaces})

    text, code = documents.identity["sha256"][split], file_digest(Path(__file__))
    folder = cached_folder(
        "ids", [code, text, split == "train", tokenizer_digest(tokenizer), most], build
    )
    if json.loads((folder / "facts.json").read_bytes())["loses_spaces"]:
        note(
            "This tokenizer does not give the text back exactly, which flatters its bits per byte."
        )
    return Ragged(np.memmap(folder / "ids", "<i4", "r"), np.memmap(folder / "offsets", "<i8", "r"))


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document[1])) > _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _require_spelled(tokenizer: Any, batch: list[Document], rows: list[list[int]]) -> bool:
    """Returns whether white space or a Unicode form is lost. Losing anything else is an error."""

    def letters(text: str) -> str:
        return "".join(unicodedata.normalize("NFKC", text).split())

    is_lossy = False
    decoded = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
    for (where, text), again in zip(batch, decoded, strict=True):
        if again != text:
            is_lossy, one, other = True, letters(text), letters(again)
            place = next(
                (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other)
            )
            require(
                one == other,
                f"{where}: the tokenizer cannot spell {one[place : place + 12]!r}, and gives back "
                f"{other[place : place + 12]!r}. Bits per byte need one that loses nothing, such "
                "as a byte-level BPE.",
            )
    return is_lossy
