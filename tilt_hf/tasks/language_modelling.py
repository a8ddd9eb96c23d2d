"""The target `lm`: each sentence on its own, between a start token and an end token."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, causal_batch
from tilt_hf.data.corpus.sentences import Segmenter, without_markers
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import SCORING, TRAINING, Documents
from tilt_hf.data.documents.subwords import tokenizer_digest
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.prose import Passage
from tilt_hf.data.files.resolve import ReadOptions, changed_since
from tilt_hf.data.files.splits import Splits, digest_of
from tilt_hf.data.overlap import HeldOut, as_passages, fingerprints
from tilt_hf.data.tokenizers import corpus_tokenizer, encode, is_unspaced
from tilt_hf.errors import TiltError, require
from tilt_hf.families import Family, Inputs
from tilt_hf.families.training_format import TrainingFormat
from tilt_hf.measures import Measure
from tilt_hf.models import TiltForCausalLM
from tilt_hf.models.packing import Shape
from tilt_hf.notes import collecting_notes
from tilt_hf.storage import Json
from tilt_hf.tasks.task import MOST_UNKNOWN, Record, SavedRun, Task
from tilt_hf.tokens import FIRST_WORD_ID, SPLITS, UNK_ID, Ints

MAX_WORDS = 10_000  # in a sentence


class _Corpus(NamedTuple):
    splits: Splits[str]  # of sentences
    documents: Documents | None  # that they come from, unless the run's rules split sentences


class CausalTask(Task):
    """A target that trains a causal language model."""

    model_class = TiltForCausalLM
    auto_class = AutoModelForCausalLM
    is_lm = True
    family: Family

    def training_batch(self, model: PreTrainedModel, batch: Batch, shape: Shape | None) -> Inputs:
        return self.family.lm_inputs(model, batch, shape)

    def loss(
        self,
        model: PreTrainedModel,
        forward: torch.nn.Module,
        inputs: Inputs,
        count: torch.Tensor | int,
    ) -> torch.Tensor:
        return self.family.lm_loss(model, forward, inputs, count)


class LanguageModelling(CausalTask):
    def __init__(
        self,
        corpus: _Corpus,
        tokenizer: PreTrainedTokenizerBase,
        family: Family,
        settings: TransferConfig,
    ) -> None:
        splits, documents = corpus
        self.ids = {
            split: encode(tokenizer, map(str.split, sentences))
            for split, sentences in splits.examples.items()
        }
        super().__init__(
            tokenizer, splits.identity, {s: ids.lengths for s, ids in self.ids.items()}
        )
        self.family, self.scored_tokens, self.settings = family, family.scored_tokens, settings
        longest = self.longest
        positions = family.max_positions or longest
        require(
            longest <= positions,
            f"A sentence of {splits.identity['name']} has {longest:,} tokens, but this model has "
            f"{positions:,} positions, and no sentence is ever cut.",
        )
        for split in [split for split in self.ids if split != "train"]:
            _require_known_words(splits, split, float((self.ids[split].values == UNK_ID).mean()))
            sentences = sorted(splits.examples[split])
            size = sum(len(sentence.encode()) + 1 for sentence in sentences)
            self.measures[split] = Measure(
                digest_of(sentences), size, True, tokenizer_digest(tokenizer)
            )
        if documents:
            self.watch_documents(documents, self.ids, by_sentence=True)
        else:
            self.trained_on = fingerprints(as_passages(splits.examples.get("train", ())))
            self.held_out = {s: HeldOut(as_passages(splits.examples[s])) for s in self.measures}

    @property
    def training_format(self) -> TrainingFormat:
        return TrainingFormat(None, True, self.settings.tokenization, self.settings.language)

    @classmethod
    def load(
        cls, settings: TransferConfig, family: Family, tokenizer: PreTrainedTokenizerBase
    ) -> Self:
        corpus = _read(Text.find(settings.data, ReadOptions.of(settings)), settings, TRAINING)
        tokenizer = corpus_tokenizer(corpus.splits.examples["train"], settings.vocab_size)
        return cls(corpus, tokenizer, family, settings)

    @classmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        settings, corpus = run.settings, None
        text = Text.find(data or settings.data, ReadOptions.of(settings))
        with suppress(TiltError) if data else nullcontext(), collecting_notes():
            corpus = _read(text, settings, TRAINING)
        if corpus is None or corpus.splits.identity["sha256"] != run.results["data"]["sha256"]:
            require(data, changed_since(text.dataset))
            corpus = _read(replace(text, dataset=text.dataset.by_todays_rules()), settings, SCORING)
        corpus.splits.examples.pop("train", None)
        return cls(corpus, run.tokenizer, run.family, settings)

    def collate(self, split: str, rows: Ints) -> Batch:
        return causal_batch(self.ids[split].take(rows))

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        losses = self.family.score_tokens(model, batch)[0].cpu().double().sum(1).tolist()
        tokens = (batch["labels"] >= 0).sum(1).tolist()
        return [{"loss": loss, "tokens": count} for loss, count in zip(losses, tokens, strict=True)]

    def metrics(self, split: str, records: list[Record]) -> Json:
        from tilt_hf.tasks.metrics import Perplexity

        scores = Perplexity(keep_in_memory=True).compute(
            losses=[record["loss"] for record in records],
            tokens=[record["tokens"] for record in records],
        )
        return scores | {"unknown_rate": float((self.ids[split].values == UNK_ID).mean())}

    def facts(self) -> Json:
        # The words, the unknown word and the end token: 10,000 for the Penn Treebank.
        return {"vocabulary_size": len(self.tokenizer) - FIRST_WORD_ID + 2}


def _require_known_words(splits: Splits[str], split: str, unknown: float) -> None:
    sample = " ".join(splits.examples[split][:200])
    cure = "Raise vocab_size, train on more text, or use subwords with --tokenizer bpe."
    if is_unspaced(sample):
        cure = "The text has no spaces between its words. For Japanese, use --tokenization mecab."
    require(
        unknown <= MOST_UNKNOWN,
        f"{unknown:.0%} of the {split} words of {splits.identity['name']} are unknown, so a "
        f"perplexity would mean nothing. {cure}",
    )


def _read(text: Text, settings: TransferConfig, purpose: str) -> _Corpus:
    dataset = text.dataset
    if (split := dataset.options.rules.split_examples) and UNSPLIT in dataset.files:
        found = _sentences((one for _, one in text.read(dataset.parts[UNSPLIT])), settings)
        return _Corpus(Splits.of(dataset.name, split(found, str, SPLITS), str), None)
    documents = Documents(text, purpose)
    examples = {s: _sentences(documents.read(s), settings) for s in documents.rows if s in SPLITS}
    return _Corpus(Splits.of(dataset.name, examples, str), documents)


def _sentences(passages: Iterable[Passage], settings: TransferConfig) -> list[str]:
    segmenter = Segmenter(settings.tokenization or "given", settings.language)
    found = []
    for passage in passages:
        require(
            passage.margin <= 1 or settings.tokenization or settings.sample_by,
            f"{passage.where}: these lines are wrapped prose, and not sentences. Find those with "
            "--tokenization moses, or read the text as it is with --tokenizer bpe. If each line is "
            "a sentence after all, pass --sample_by line.",
        )
        for words in segmenter(passage):
            if len(words) > MAX_WORDS:
                raise TiltError(
                    f"{passage.where} has {len(words):,} words, starting "
                    f"{' '.join(words[:6])!r:.40}. A sentence may have {MAX_WORDS:,}, and none is "
                    "ever cut: put one sentence on each line, or set tokenization."
                )
            if words := without_markers(words) if settings.rules.cleans_text else words:
                found.append(" ".join(words))
    return found
