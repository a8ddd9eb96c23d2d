"""A source in the pieces of another model's tokenizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from transformers import AutoTokenizer

from tilt_hf.data.batches import Batch, Marks, Masking, causal_batch, framed, input_batch
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.data.pretraining.sources import Source
from tilt_hf.errors import require
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.storage.files import cache_folder, value_digest
from tilt_hf.storage.sealing import is_whole, seal
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, SPECIAL_TOKENS, UNK_ID, Ragged, offsets_of

_TOKENIZER_SENTENCES = 200_000
_LONGEST = 4096  # pieces in a sentence, for a model that states no limit


class SubwordData(PretrainingData):
    """Each word is tokenised once, and a sentence is its words' pieces end to end."""

    is_word_level = False

    def __init__(
        self, source: Source, settings: PretrainSettings, tokenizer: Any, positions: int | None
    ) -> None:
        super().__init__(source, settings)
        self.marks = Marks.of(tokenizer)
        spaced = [f" {word}" for word in (*SPECIAL_TOKENS, *source.words)]
        pieces = tokenizer(spaced, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        if tokenizer.unk_token_id is not None:
            pieces[UNK_ID] = [tokenizer.unk_token_id]
        self.pieces = Ragged.from_rows(pieces)
        most = source.longest * int(self.pieces.lengths.max())
        # ELMo's positions are words, so only a model of pieces has a limit.
        self.predicts_words = settings.objective == "bilm"
        self.longest = most if self.predicts_words else min(most, (positions or _LONGEST) - 2)
        self.vocab_size = FIRST_WORD_ID + min(settings.vocab_size, len(source.words))

        lengths = self._in_pieces(source.validation.ids).lengths
        if cut := int((lengths > self.longest).sum()):
            source.notes.append(
                f"{cut / len(lengths):.1%} of the validation sentences are cut to the model's "
                f"{self.longest} pieces, and training is cut alike. Lower max_length to avoid it."
            )
        if self.masking is not None:
            require(
                tokenizer.mask_token_id is not None, "This tokenizer has no mask token for mlm."
            )
            ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
            self.masking = Masking(ordinary, *self.rates, tokenizer.mask_token_id, self.marks)

    def _in_pieces(self, sentences: Ragged) -> Ragged:
        words = self.pieces.take(sentences.values)
        return Ragged(words.values, words.offsets[sentences.offsets])

    def _collate(self, sentences: Ragged, split: str, start: int) -> Batch:
        pieces = self._in_pieces(sentences)
        if self.predicts_words:
            labels = np.full(len(pieces.values), IGNORE)
            last_pieces = np.cumsum(self.pieces.lengths[sentences.values]) - 1
            labels[last_pieces] = np.where(
                sentences.values < self.vocab_size, sentences.values, UNK_ID
            )
            targets = framed(Ragged(labels, pieces.offsets), IGNORE, IGNORE, IGNORE)
            return input_batch(pieces, self.marks) | {"labels": targets}
        kept = pieces.values[pieces.positions < self.longest]
        pieces = Ragged(kept, offsets_of(np.minimum(pieces.lengths, self.longest)))
        if self.masking is None:
            return causal_batch(pieces, self.marks)
        return super()._collate(pieces, split, start)


def trained_tokenizer(model: Any, source: Source, size: int, run: Path) -> Any:
    """A tokenizer of `model`'s kind, trained on the source.

    Training one breaks ties differently each time, so a run reuses its own, or else a cached one.
    """
    for folder in (run, *sorted(run.glob("checkpoint-*"))):
        if RunFolder(folder).is_finished or is_whole(folder):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    key = value_digest([model.backend_tokenizer.to_str(), source.identity, size])[:32]
    folder = cache_folder("tokenizers", key)
    with FileLock(folder.with_suffix(".lock")):
        if not is_whole(folder):
            for stale in folder.iterdir():
                stale.unlink()
            model.train_new_from_iterator(
                _texts(source), size, show_progress=False
            ).save_pretrained(folder)
            seal(folder)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _texts(source: Source) -> Iterator[list[str]]:
    count = min(
        _TOKENIZER_SENTENCES, source.statistics.get("training_sentences", _TOKENIZER_SENTENCES)
    )
    for start in range(0, count, 10_000):
        rows = source.training(start, min(start + 10_000, count)).tolist()
        yield [
            " ".join(source.words[i - FIRST_WORD_ID] for i in row if i != UNK_ID) for row in rows
        ]
