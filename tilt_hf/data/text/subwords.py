"""Trains a byte-level BPE tokenizer, and converts documents to memory-mapped token ids."""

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

# A BPE tokenizer is trained on at most about this many characters.
BPE_SAMPLE = 50_000_000
# This many characters are tokenized at once.
_BATCH = 500_000
# A piece of a long document is tokenized with this many preceding characters as context.
_BEFORE = 200
# A tokenizer may drop or change at most this share of a text's characters.
_NEGLIGIBLE = 0.001


def train_bpe(
    documents: Store[Passage], size: int, sample: int = BPE_SAMPLE
) -> PreTrainedTokenizerFast:
    """Train a byte-level BPE tokenizer on the first `sample` characters of the training split.

    The tokenizer has one special token, which marks both the start and the end of a document.
    """
    require(
        size > 256,
        "A byte-level BPE tokenizer has a token for each of the 256 bytes, so vocab_size must be "
        f"above 256, not {size}.",
    )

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
    max_tokens: int | None = None,
) -> Ragged:
    """Return the token ids of each document of a split, each beginning with the start token.

    In the training split, a document also ends with the end token if that differs from the start
    token. With `max_tokens`, tokenizing stops after the batch that reaches that many tokens.
    """
    start = start_id(tokenizer)
    end = tokenizer.eos_token_id
    ending = [end] if split == "train" and end not in (None, start) else []
    if (ids_by_text := documents.source.token_ids) is not None:
        rows = (ids_by_text[passage.text.strip()] for passage in documents.rows[split])
        return Ragged.from_rows([start, *row, *ending] for row in rows)

    def build(folder: Path) -> Json:
        offsets = array("q")
        total = 0
        lost = 0
        size = 0
        is_lossless = _is_lossless(tokenizer)
        with (folder / "ids").open("wb") as file:
            for batch in _batches(_pieces(documents, split)):
                rows, missing = _ids_of(tokenizer, batch, is_lossless)
                lost = lost + missing
                size = size + sum(len(piece.text) for piece in batch)
                for piece, row in zip(batch, rows, strict=True):
                    if not piece.before:
                        previous_ending = np.array(ending if offsets else [], "<i4")
                        total += file.write(previous_ending.tobytes()) // 4
                        offsets.append(total)
                    ids = row if piece.before else [start, *row]
                    total += file.write(np.array(ids, "<i4").tobytes()) // 4
                if total >= (max_tokens or np.inf):
                    break
            else:
                total += file.write(np.array(ending, "<i4").tobytes()) // 4
        require(
            lost <= _NEGLIGIBLE * size,
            f"This tokenizer drops or changes {lost / size:.1%} of the characters in the {split} "
            "text, such as white space, so the model's bits per byte would look better than they "
            "are. Use a byte-level tokenizer.",
        )
        return {"offsets": np.array([*offsets, total], np.int64)}

    key = [documents.digest(split), split == "train", tokenizer_digest(tokenizer), max_tokens]
    folder, values = cached_build("ids", key, build)
    return Ragged(np.memmap(folder / "ids", "<i4", "r"), values["offsets"])


def _is_lossless(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether a tokenizer is a plain byte-level BPE, which can never lose text.

    The output of such a tokenizer does not have to be decoded and checked.
    """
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
    """A piece of a document. Long documents are tokenized in pieces, to bound memory use."""

    where: str
    text: str
    # The end of the previous piece, or an empty string if this piece starts its document.
    before: str


def _pieces(documents: Store[Passage], split: str) -> Iterator[_Piece]:
    where = text = before = ""
    for passage, starts in zip(documents.rows[split], documents.starts(split), strict=True):
        if starts:
            if text:
                yield _Piece(where, text, before)
            where = passage.where
            text = ""
            before = ""
        text += passage.text
        if len(text) > _BATCH // 2:
            *full, text = split_into_chunks(text)
            for part in full:
                yield _Piece(where, part, before)
                where = passage.where
                before = part[-_BEFORE:]
    yield _Piece(where, text, before)


def _batches(parts: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch = []
    size = 0
    for piece in parts:
        batch.append(piece)
        if (size := size + len(piece.text)) > _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _ids_of(
    tokenizer: PreTrainedTokenizerBase, batch: list[_Piece], is_lossless: bool
) -> tuple[list[list[int]], int]:
    """Tokenize pieces of documents, and return their ids and the number of characters lost.

    Each piece gets the ids that it would have within its whole document. A tokenizer may lose white
    space or normalise Unicode, but any other change to the text raises an error.
    """
    texts = [piece.before + piece.text for piece in batch]
    lost = 0
    rows = plain_ids(tokenizer, texts)
    decoded = (
        texts if is_lossless else tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
    )
    for number, (piece, text, decoded_text) in enumerate(zip(batch, texts, decoded, strict=True)):
        if decoded_text != text:
            _require_same_letters(piece.where, text, decoded_text)
            original, restored = (
                Counter(unicodedata.normalize("NFC", t.strip())) for t in (text, decoded_text)
            )
            lost += (original - restored).total()
        if piece.before:
            [context_ids] = plain_ids(tokenizer, [piece.before])
            is_clean_cut = rows[number][: len(context_ids)] == context_ids
            rows[number] = rows[number][len(context_ids) :]
            if not is_clean_cut:
                [rows[number]] = plain_ids(tokenizer, [piece.text])
    return rows, lost


def require_nothing_lost(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], name: str
) -> None:
    """Raise an error if a tokenizer silently drops a character that occurs in `texts`.

    Lowercasing a character or replacing it with the unknown token is allowed.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.BPE) or backend.model.unk_token:
        # Any other kind of tokenizer replaces a character that it lacks with its unknown token.
        return
    for character in sorted(set("".join(texts))):
        normalized = (
            backend.normalizer.normalize_str(character) if backend.normalizer else character
        )
        if normalized.strip():
            alone, after = backend.encode_batch([" ", f" {character}"], add_special_tokens=False)
            is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
            is_lost = after.ids == alone.ids
            is_lost |= is_byte_level and normalized.strip() not in backend.decode(after.ids)
            require(
                not is_lost or backend.model.end_of_word_suffix,
                f"This tokenizer silently drops the character {character!r}, which occurs in "
                f"{name}. Use the tokenizer that the model was trained with, or remove the text "
                "that contains this character.",
            )


def _require_same_letters(where: str, text: str, decoded_text: str) -> None:
    original, restored = (
        "".join(unicodedata.normalize("NFKC", t).split()) for t in (text, decoded_text)
    )
    start = len(commonprefix([original, restored]))  # noqa: RUF071, since these are not paths
    require(
        original == restored,
        f"{where}: the tokenizer changes the text {original[start : start + 12]!r} into "
        f"{restored[start : start + 12]!r}. Bits per byte can only be measured with a tokenizer "
        "that loses no text, such as a byte-level BPE.",
    )
