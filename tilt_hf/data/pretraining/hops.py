"""Builds the "hop" languages of Kallini et al. (2024) from a treebank in CoNLL-U format.

In these languages, each third-person present-tense verb is replaced by its lemma, and a marker for
singular or plural is inserted a fixed number of words later.
"""

import numpy as np

from tilt_hf.config.pretrain import USUAL_LENGTHS, PretrainConfig
from tilt_hf.data.examples import tree_splits
from tilt_hf.data.files.resolve import Data, ReadOptions
from tilt_hf.data.files.treebank import Tree, treebank_data
from tilt_hf.data.overlap import HeldOutText, as_passages, fingerprints
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.data.store import Purpose
from tilt_hf.data.tokenizers import most_frequent_words, word_counts
from tilt_hf.errors import require
from tilt_hf.seeding import epoch_order
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.language import Sentences, is_word
from tilt_hf.tokens import FIRST_WORD_ID, UNK_ID, Ragged

DISTANCE = 4
MARKERS = {"Sing": "<sing>", "Plur": "<plur>"}
_ID = 0
_LEMMA = 2
_UPOS = 3
_FEATURES = 5
_HEAD = 6
_DEPREL = 7


def _features(word: list[str]) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in word[_FEATURES].split("|"))


def _marker(tree: Tree, word: list[str]) -> str | None:
    """Return the singular or plural marker of a third-person present verb, or None for other words.

    Many treebanks do not annotate the person and number of a plural verb. They are then taken from
    the verb's subject.
    """
    features = _features(word)
    is_finite_present = features.get("Tense") == "Pres" and features.get("VerbForm") == "Fin"
    if word[_UPOS] != "VERB" or not is_finite_present:
        return None
    if "Person" not in features:
        for other in tree.words:
            if other[_HEAD] == word[_ID] and other[_DEPREL].startswith("nsubj"):
                subject = _features(other)
                features["Person"] = subject.get("Person", "3")
                # A singular verb would have its person annotated, so only a plural counts here.
                number = features.get("Number", subject.get("Number", ""))
                features["Number"] = number.replace("Sing", "")
    return MARKERS.get(features.get("Number", "")) if features.get("Person") == "3" else None


def apply_hop(tree: Tree, kind: str, distance: int) -> list[str] | None:
    """Return a sentence's words with a singular or plural marker after each present-tense verb.

    The marker comes `distance` words later if `kind` is `hop`, `distance` tokens later if it is
    `token_hop`, and directly after the verb otherwise. The result is None if a marker would fall
    beyond the end of the sentence for any `kind`, so that all three keep the same sentences.
    """
    rows = [["_".join(form.split())] for form in tree.forms]
    is_punctuation = tree.punctuation
    for position, word in enumerate(tree.words):
        if marker := _marker(tree, word):
            later = [n for n in range(position + 1, len(rows)) if not is_punctuation[n]]
            if len(later) < distance:
                return None
            after = {"hop": later[distance - 1], "token_hop": position + distance}.get(
                kind, position
            )
            rows[position][0] = "_".join(word[_LEMMA].split())
            rows[after].append(marker)
    return [word for row in rows for word in row]


class HopSource(PretrainingSource):
    """Pretraining data made from a treebank by moving each verb's singular or plural marker.

    The marker comes a few words after the verb (`hop`), a few tokens after it (`token_hop`), or
    directly after it (`hop_control`). All three use the same sentences and the same vocabulary, so
    their losses are comparable.
    """

    def __init__(self, data: Data, settings: PretrainConfig) -> None:
        kind = str(settings.perturb)
        distance = settings.window or DISTANCE
        source = treebank_data(data, ReadOptions.of(settings))
        name = source.name
        splits = tree_splits(source, Purpose.PRETRAINING, annotated=False)
        shortest, self.longest = (
            getattr(settings, n) or default for n, default in USUAL_LENGTHS.items()
        )
        sentences: dict[str, list[tuple[Tree, list[str]]]] = {}
        for split in ("train", "validation"):
            perturbed = ((tree, apply_hop(tree, kind, distance)) for tree in splits.examples[split])
            sentences[split] = [
                (t, row) for t, row in perturbed if row and shortest <= len(row) <= self.longest
            ]
        sentences["train"] = sentences["train"][: settings.num_sentences]
        sentences["validation"] = sentences["validation"][: settings.validation_sentences]
        counts = word_counts(" ".join(row) for _, row in sentences["train"])
        verbs = sum(counts[marker] for marker in MARKERS.values())
        require(
            verbs and sentences["validation"],
            f"The perturbation {kind} needs third-person present-tense verbs that are followed by "
            f"at least {distance} words, and {name} has too few sentences with one. Give a "
            "CoNLL-U treebank with lemmas, UPOS tags and features such as Tense=Pres.",
        )
        require(
            counts["_"] < verbs,
            f"The perturbation {kind} replaces verbs by their lemmas, but {name} has no lemmas. "
            "Give a CoNLL-U treebank whose LEMMA column is filled in.",
        )
        ranked = list(filter(is_word, most_frequent_words(counts, None)))
        self.words = list(dict.fromkeys([*ranked[: settings.vocab_size], *MARKERS.values()]))
        ids = {word: number for number, word in enumerate(self.words, FIRST_WORD_ID)}
        self._train, held_out = (
            Ragged.from_rows([ids.get(word, UNK_ID) for word in row] for _, row in pairs)
            for pairs in sentences.values()
        )
        self.validation = Sentences(held_out, np.full(len(held_out.values), -1))
        self._seed = settings.data_seed

        trained, scored = (
            list(as_passages(t.text() for t, _ in pairs)) for pairs in sentences.values()
        )
        self.fingerprints = fingerprints(trained)
        self.seen_rate = HeldOutText.of(scored, whole=True).share_in(self.fingerprints)
        self.statistics = {"training_sentences": len(self._train)}
        self.file_digests = []
        self.notes = [
            f"The perturbation keeps {len(self._train):,} of the {len(splits.examples['train']):,} "
            f"training sentences, and inserts {verbs:,} singular or plural markers. The run makes "
            f"{settings.max_steps * settings.batch_size / len(self._train):.2f} passes over them."
        ]
        controls = [
            [apply_hop(tree, "", distance) for tree, _ in pairs] for pairs in sentences.values()
        ]
        self.identity = {"kind": "corpus", "name": name, "perturb": kind, "window": distance}
        self.identity["sha256"] = value_digest([self.words, controls])
        self.comparison_group = self.identity["sha256"]

    def training(self, start: int, stop: int) -> Ragged:
        return self._train.take(epoch_order(self._seed, len(self._train), start, stop))
