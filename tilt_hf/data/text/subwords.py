"""Training a byte-level BPE on a text, and turning its documents into memory-mapped ids."""

import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tilt_hf.data.files.text import END_OF_TEXT, Passage
from tilt_hf.data.store import Store, cached_build
from tilt_hf.data.tokenizers import plain_ids, start_id, tokenizer_digest
from tilt_hf.errors import require
from tilt_hf.reading import split_into_chunks
from tilt_hf.storage import Json
from tilt_hf.tokens import Ragged

BPE_SAMPLE = 50_000_000  # characters that a BPE is trained on
_BATCH = 500_000  # characters that are tokenised at once
_BEFORE = 200  # characters that a piece of a document is tokenised after
_NEGLIGIBLE = 0.001  # of a text, if a tokenizer loses that much


def train_bpe(
    documents: Store[Passage], size: int, sample: int = BPE_SAMPLE
) -> PreTrainedTokenizerFast:
    """Train a BPE on the first `sample` characters of the training split.

    Its one special token both starts and ends a document.
    """
    require(size > 256, f"A byte-level BPE needs a vocab_size above 256, not {size}.")

    def texts() -> Iterator[str]:
        total = 0
        for piece in _pieces(documents, "train"):
            yield piece.text
            if (total := total + len(piece.text)) > sample:
                return

    def train(folder: Path) -> Json:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        options: Any = {
            "special_tokens": [END_OF_TEXT],
            "initial_alphabet": alphabet,
            "show_progress": False,
        }
        tokenizer.train_from_iterator(texts(), trainers.BpeTrainer(vocab_size=size, **options))
        tokenizer.save(str(folder / "tokenizer.json"))
        return {}

    folder = cached_build("tokenizers", [documents.digest("train"), size, sample], train)[0]
    return PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def tokenize_documents(
    documents: Store[Passage],
    split: str,
    tokenizer: PreTrainedTokenizerBase,
    most: int | None = None,
) -> Ragged:
    """Return the ids of each document, after the start token.

    In training a document has the end token too, if that is another. With `most`, this stops after
    the batch that brings it to so many tokens.
    """
    start, end = start_id(tokenizer), tokenizer.eos_token_id
    ending = [end] if split == "train" and end not in (None, start) else []
    if (given := documents.source.token_ids) is not None:
        rows = (given[passage.text.strip()] for passage in documents.rows[split])
        return Ragged.from_rows([start, *row, *ending] for row in rows)

    def build(folder: Path) -> Json:
        offsets, total, lost, size = array("q"), 0, 0, 0
        is_lossless = _is_lossless(tokenizer)
        with (folder / "ids").open("wb") as file:
            for batch in _batches(_pieces(documents, split)):
                rows, missing = _ids_of(tokenizer, batch, is_lossless)
                lost, size = lost + missing, size + sum(len(piece.text) for piece in batch)
                for piece, row in zip(batch, rows, strict=True):
                    if not piece.before:
                        total += (
                            file.write(np.array(ending if offsets else [], "<i4").tobytes()) // 4
                        )
                        offsets.append(total)
                    ids = row if piece.before else [start, *row]
                    total += file.write(np.array(ids, "<i4").tobytes()) // 4
                if total >= (most or np.inf):
                    break
            else:
                total += file.write(np.array(ending, "<i4").tobytes()) // 4
        require(
            lost <= _NEGLIGIBLE * size,
            f"This tokenizer drops or changes {lost / size:.1%} of the {split} text, such as its "
            "white space, which would flatter its bits per byte. Use a byte-level one.",
        )
        return {"offsets": np.array([*offsets, total], np.int64)}

    key = [documents.digest(split), split == "train", tokenizer_digest(tokenizer), most]
    folder, values = cached_build("ids", key, build)
    return Ragged(np.memmap(folder / "ids", "<i4", "r"), values["offsets"])


def _is_lossless(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether this is a plain BPE of all 256 bytes, whose ids need no decoding to check."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (
        backend is not None
        and backend.normalizer is None
        and isinstance(backend.model, models.BPE)
        and not (backend.model.continuing_subword_prefix or backend.model.end_of_word_suffix)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
        and not backend.pre_tokenizer.add_prefix_space
        and all(token.special for token in backend.get_added_tokens_decoder().values())
        and None not in map(backend.token_to_id, pre_tokenizers.ByteLevel.alphabet())
    )


class _Piece(NamedTuple):
    """A bounded part of a document, so that memory does not depend on where documents end."""

    where: str
    text: str
    before: str  # the end of the piece before it, unless it starts the document


def _pieces(documents: Store[Passage], split: str) -> Iterator[_Piece]:
    where = text = before = ""
    for passage, starts in zip(documents.rows[split], documents.starts(split), strict=True):
        if starts:
            if text:
                yield _Piece(where, text, before)
            where, text, before = passage.where, "", ""
        text += passage.text
        if len(text) > _BATCH // 2:
            *full, text = split_into_chunks(text)
            for part in full:
                yield _Piece(where, part, before)
                where, before = passage.where, part[-_BEFORE:]
    yield _Piece(where, text, before)


def _batches(parts: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in parts:
        batch.append(piece)
        if (size := size + len(piece.text)) > _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _ids_of(
    tokenizer: PreTrainedTokenizerBase, batch: list[_Piece], is_lossless: bool
) -> tuple[list[list[int]], int]:
    """Return the ids that the pieces have within their documents, and the characters that are lost.

    Losing more than white space or a Unicode form is an error.
    """
    texts, lost = [piece.before + piece.text for piece in batch], 0
    rows = plain_ids(tokenizer, texts)
    decoded = (
        texts if is_lossless else tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
    )
    for number, (piece, text, again) in enumerate(zip(batch, texts, decoded, strict=True)):
        if again != text:
            _require_same_letters(piece.where, text, again)
            one, other = (Counter(unicodedata.normalize("NFC", t.strip())) for t in (text, again))
            lost += (one - other).total()
        if piece.before:
            [known] = plain_ids(tokenizer, [piece.before])
            is_clean_cut = rows[number][: len(known)] == known
            rows[number] = rows[number][len(known) :]
            if not is_clean_cut:
                [rows[number]] = plain_ids(tokenizer, [piece.text])
    return rows, lost


def require_nothing_lost(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], name: str
) -> None:
    """Refuse a tokenizer that drops text. It may fold case, and may have an unknown token."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.BPE) or backend.model.unk_token:
        return  # any other kind marks what it lacks as unknown
    for character in sorted(set("".join(texts))):
        kept = backend.normalizer.normalize_str(character) if backend.normalizer else character
        if kept.strip():
            alone, after = backend.encode_batch([" ", f" {character}"], add_special_tokens=False)
            is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
            is_lost = after.ids == alone.ids
            is_lost |= is_byte_level and kept.strip() not in backend.decode(after.ids)
            require(
                not is_lost or backend.model.end_of_word_suffix,
                f"This tokenizer silently drops {character!r}, which {name} has. Use the "
                "tokenizer that the model was trained with, or leave such text out.",
            )


def _require_same_letters(where: str, text: str, again: str) -> None:
    one, other = ("".join(unicodedata.normalize("NFKC", t).split()) for t in (text, again))
    place = len(commonprefix([one, other]))  # noqa: RUF071, since these are not paths
    require(
        one == other,
        f"{where}: the tokenizer cannot spell {one[place : place + 12]!r}, and gives back "
        f"{other[place : place + 12]!r}. Bits per byte need one that loses nothing, such as a "
        "byte-level BPE.",
    )
