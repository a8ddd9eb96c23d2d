"""Building the tokenizers of our own models, and calling, digesting and loading any tokenizer."""

import copy
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from tilt_hf.data.tokenization_saved import SavedTokenizer
from tilt_hf.errors import TiltError, require
from tilt_hf.runs import RESULTS
from tilt_hf.storage import MANIFEST, Json, value_digest
from tilt_hf.tokens import BOS, EOS, MASK, PAD, SPECIAL_TOKENS, UNK, UNK_ID, Ragged, offsets_of

WHITESPACE = r"[\s\x1c-\x1f]+"  # exactly what `str.split` splits on
_ATTACHED_ENDS = rf"\A{BOS}|{EOS}\z"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A number, one character of a script that has no spaces, a word, or a single mark.
_SYMBOL = rf"-?\d+|[{_UNSPACED}]\p{{M}}*|[\w&&[^{_UNSPACED}]]+|[^\w\s]"
_SYMBOLS = pre_tokenizers.Split(Regex(_SYMBOL), "removed", invert=True)
_START, _END, _PAD, _WORD_END = "<S>", "</S>", "<pad>", "</w>"
_PROBE = "It's 2024: the  Café's\n猫 WON'T pay $1,000."  # which tells tokenizers apart
_BATCH_CHARACTERS = 200_000
_DIGESTS: dict[object, str] = {}


def word_tokenizer(
    words: Sequence[str], *, add_eos: bool = False, lowercase: bool = False
) -> PreTrainedTokenizerFast:
    """Build a tokenizer that splits on whitespace and looks up whole words.

    The special tokens come first, then `words` in their order. It adds a start token, so that its
    output is a prompt to continue. With `add_eos`, for bidirectional encoders, it adds the end
    token too.
    """
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNK))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WHITESPACE), "removed")
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    if not add_eos:
        # trl appends the end token to a text with no space, which must not spoil the last word.
        edges = pre_tokenizers.Split(Regex(_ATTACHED_ENDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([edges, tokenizer.pre_tokenizer])
        # A word decodes with the space before it, as in GPT-2: the text-generation pipeline appends
        # the decoded continuation straight to the prompt.
        tokenizer.decoder = decoders.Replace(Regex(f"^(?!{BOS}$)"), " ")
    return _with_special_tokens(tokenizer, add_eos)


def is_word_level(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, models.WordLevel)


def symbols_of(text: str) -> list[str]:
    """Cut a text as `symbol_tokenizer` does. Python's patterns would cut Hindi at each vowel."""
    return [symbol for symbol, _ in _SYMBOLS.pre_tokenize_str(text)]


def is_unspaced(text: str) -> bool:
    """Return whether most of a text is in a script that puts no spaces between words."""
    others = normalizers.Replace(Regex(f"[{_UNSPACED}]"), "").normalize_str(text)
    return 2 * len(others) < len(text)


def symbol_vocabulary(texts: Iterable[str], vocab_size: int | None) -> list[str]:
    """Return the tokens of `symbol_tokenizer`: the digits, and the symbols that `texts` repeat."""
    symbols: Counter[str] = Counter()
    for word, count in word_counts(texts).items():  # no symbol has a space in it
        for symbol in [word] if word.isascii() and word.isalpha() else symbols_of(word):
            symbols[symbol] += count
    numbers = set(filter(re.compile(r"-?[0-9]+").fullmatch, symbols))
    digits = ["-", *"0123456789", *(f"##{digit}" for digit in range(10))] if numbers else []
    counts = {word: symbols[word] for word in symbols.keys() - numbers - set(digits)}
    return [*SPECIAL_TOKENS, *digits, *most_frequent_words(counts_above_one(counts), vocab_size)]


def symbol_tokenizer(tokens: Sequence[str]) -> PreTrainedTokenizerFast:
    """Build a tokenizer of whole words and marks that spells numbers, since few of them repeat.

    A digit after a number's first is written `##7`, so that `15` is not `1 5`.
    """
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=UNK))
    tokenizer.pre_tokenizer = _SYMBOLS
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return _with_special_tokens(tokenizer, add_eos=True)


def _with_special_tokens(tokenizer: Tokenizer, add_eos: bool) -> PreTrainedTokenizerFast:
    """Wrap `tokenizer`. Each text of a pair gets the special tokens that a single text gets."""
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        add_bos_token=True,
        add_eos_token=add_eos,
        pad_token=PAD,
        unk_token=UNK,
        bos_token=BOS,
        eos_token=EOS,
        mask_token=MASK,
        split_special_tokens=not add_eos,  # "a<s>b" is one word to score, but "<mask>." is two
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def batches_of_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield texts in lists of about `_BATCH_CHARACTERS`, so that memory does not grow with them."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 1) > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def word_counts(texts: Iterable[str]) -> Counter[str]:
    """Count what lies between the spaces of `texts`. Every vocabulary of words starts here."""
    counts: Counter[str] = Counter()
    for batch in batches_of_texts(texts):
        counts.update(" ".join(batch).split(" "))
    del counts[""]
    return counts


def most_frequent_words(counts: Mapping[str, int], limit: int | None) -> list[str]:
    """Return at most `limit` words, the commonest first and ties in alphabetical order."""
    words = sorted(counts.keys() - SPECIAL_TOKENS)
    return sorted(words, key=counts.__getitem__, reverse=True)[:limit]


def counts_above_one(counts: Mapping[str, int]) -> dict[str, int]:
    """Return the counts that are above 1."""
    return {key: count for key, count in counts.items() if count > 1}


def corpus_tokenizer(sentences: Iterable[str], vocab_size: int | None) -> PreTrainedTokenizerFast:
    """Build a tokenizer of the `vocab_size` commonest words in `sentences`, or of all of them.

    If that leaves no word unknown, those seen once become so. Otherwise the unknown token would be
    scored without ever having been trained, at an arbitrary cost.
    """
    counts = word_counts(" ".join(sentence.split()) for sentence in sentences)
    words = most_frequent_words(counts, vocab_size)
    if UNK not in counts and len(words) == len(counts.keys() - SPECIAL_TOKENS):
        words = most_frequent_words(counts_above_one(counts), None)
    return word_tokenizer(words)


def word_ids(vocabulary: Mapping[str, int], sentences: Sequence[str]) -> Ragged:
    """Look up the words of sentences that have single spaces. No start or end token is added."""
    lengths = [sentence.count(" ") + 1 for sentence in sentences]
    words = chain.from_iterable(" ".join(batch).split(" ") for batch in batches_of_texts(sentences))
    ids = np.fromiter(map(vocabulary.get, words, repeat(UNK_ID)), np.int32, sum(lengths))
    return Ragged(ids, offsets_of(lengths))


def without_markers(sentence: str) -> str:
    """Drop a sentence's own start and end marks, which a model would otherwise be given twice."""
    if BOS not in sentence and EOS not in sentence:
        return sentence
    words = sentence.split(" ")
    return " ".join(words[words[0] == BOS : len(words) - (words[-1] == EOS)])


def tokenizer_config_values(tokenizer: PreTrainedTokenizerBase) -> Json:
    """Return the values of a model's config that follow from its tokenizer."""
    names = ("pad_token_id", "bos_token_id", "eos_token_id")
    return {"vocab_size": len(tokenizer)} | {name: getattr(tokenizer, name) for name in names}


def matches_vocab_size(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> bool:
    """Return whether the config's embeddings have a row for each token, and few rows to spare."""
    return 0.95 * config.vocab_size <= len(tokenizer) <= config.vocab_size


def start_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return what a text is scored after: the start token, or else the end token."""
    for name in ("bos", "eos", "cls"):
        if (token := getattr(tokenizer, f"{name}_token_id")) is not None:
            return token
    raise TiltError("This tokenizer has no start or end token, which a text is scored after.")


def plain_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokenize texts with no token added. Text that spells a special token stays text."""
    return encode_texts(tokenizer, texts, add_special_tokens=False)[0]


def encode_texts(
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    pairs: Sequence[str] | None = None,
    *,
    add_special_tokens: bool = True,
    max_length: int | None = None,
) -> tuple[list[list[int]], list[list[int]] | None]:
    """Return the ids that calling the tokenizer gives, without the cost of its offsets and masks.

    Returns:
        Each text's ids and, for pairs under a tokenizer whose model takes them, its token types.
    """
    has_types = pairs is not None and "token_type_ids" in tokenizer.model_input_names
    if not tokenizer.is_fast:
        cut = {"truncation": True, "max_length": max_length} if max_length else {}
        options = {"add_special_tokens": add_special_tokens, "split_special_tokens": True}
        batch = tokenizer(texts, pairs, verbose=False, **options, **cut)
        return batch["input_ids"], batch["token_type_ids"] if has_types else None
    backend = tokenizer.backend_tokenizer  # the tokenizer sets these three anew at each call
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    if max_length:
        backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    inputs = list(texts if pairs is None else zip(texts, pairs, strict=True))
    rows = backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
    return [row.ids for row in rows], [row.type_ids for row in rows] if has_types else None


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a digest of what decides the ids of a text."""
    ends = start_id(tokenizer), tokenizer.eos_token_id
    key = (hashlib.sha256(serialize_tokenizer(tokenizer).encode()).digest(), *ends)
    if key not in _DIGESTS:  # sorting a large vocabulary is slow, and a run asks several times
        rules = json.loads(serialize_tokenizer(tokenizer)) if tokenizer.is_fast else {}
        # Splitting off a start or end token that a tool has attached changes the id of no word.
        steps = (rules.get("pre_tokenizer") or {}).get("pretokenizers", [])
        if len(steps) == 2 and steps[0].get("pattern") == {"Regex": _ATTACHED_ENDS}:
            rules["pre_tokenizer"] = steps[1]
        parts = [rules.get(name) for name in ("normalizer", "pre_tokenizer", "model")]
        _DIGESTS[key] = value_digest([parts, tokenizer.get_vocab(), *ends])
    return _DIGESTS[key]


def serialize_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return all of a tokenizer's rules as text, without what its last call left set."""
    if not tokenizer.is_fast:
        return json.dumps([type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer(_PROBE).data])
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer.backend_tokenizer.to_str()


def with_pair_separator(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a tokenizer that marks where the first text of a pair ends, as GPT-2's does not."""
    if tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add():
        return tokenizer
    mark = tokenizer.sep_token or tokenizer.eos_token
    require(
        mark and tokenizer.is_fast,
        "This tokenizer has no token to put between the two texts of a pair. Use another one.",
    )
    plain = plain_ids(tokenizer, ["a"])[0]
    usual = tokenizer("a").input_ids
    start = usual.index(plain[0]) if plain else len(usual)
    before, after = map(
        tokenizer.convert_ids_to_tokens, (usual[:start], usual[start + len(plain) :])
    )
    marked = copy.deepcopy(tokenizer)
    marked.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", mark, "$B:1", *after],
        special_tokens=[(t, tokenizer.convert_tokens_to_ids(t)) for t in {*before, mark, *after}],
    )
    return marked


def elmo_tokenizer() -> PreTrainedTokenizerFast:
    """Build a tokenizer of the UTF-8 bytes of each word, with another id for its last byte."""
    # `ByteLevel` writes a visible byte as itself, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
    symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokens = [*symbols, *(symbol + _WORD_END for symbol in symbols), _START, _END, _PAD]

    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WHITESPACE), "removed"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        add_bos_token=True,
        add_eos_token=True,
        bos_token=_START,
        eos_token=_END,
        pad_token=_PAD,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )


def read_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Load the tokenizer in `folder` so that it gives the ids that its `tokenizer.json` does."""
    described = folder / "tokenizer_config.json"
    kind = json.loads(described.read_bytes()).get("tokenizer_class") if described.is_file() else ""
    if kind == SavedTokenizer.__name__:
        SavedTokenizer.register_for_auto_class()
        return SavedTokenizer.from_pretrained(folder)
    is_ours = any((folder / name).is_file() for name in (RESULTS, MANIFEST))
    if is_ours and kind == PreTrainedTokenizerFast.__name__:
        return _with_pair_template(PreTrainedTokenizerFast.from_pretrained(folder))
    return _as_its_file(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), folder)


def _with_pair_template(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Give a pair the special tokens of a single text, if the tokenizer gives it none."""
    added = tokenizer("")["input_ids"]
    if added and not tokenizer.num_special_tokens_to_add(pair=True):
        tokenizer.add_bos_token = added[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = added[-1] == tokenizer.eos_token_id
    return tokenizer


def _as_its_file(tokenizer: PreTrainedTokenizerBase, folder: Path) -> PreTrainedTokenizerBase:
    """`AutoTokenizer` rebuilds a tokenizer by its architecture's rules, which may be others."""
    file, described = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not (file.is_file() and tokenizer.is_fast):
        return tokenizer
    saved = Tokenizer.from_file(str(file))
    saved.no_padding()
    saved.no_truncation()
    sets_space = described.is_file() and "add_prefix_space" in json.loads(described.read_bytes())
    text = f" {_PROBE}" if sets_space else _PROBE
    ours, theirs = (
        one.encode(text, add_special_tokens=False).ids
        for one in (saved, tokenizer.backend_tokenizer)
    )
    if ours == theirs:
        return tokenizer
    known = saved.get_vocab()
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if str(v) in known}
    if saved.num_special_tokens_to_add(False) == 0:
        saved.post_processor = tokenizer.backend_tokenizer.post_processor
    return PreTrainedTokenizerFast(
        tokenizer_object=saved, model_max_length=tokenizer.model_max_length, **special
    )


def reloadable_tokenizer(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> PreTrainedTokenizerBase:
    """Return the tokenizer in a form that gives the same ids once it is saved beside `config`.

    For some architectures, such as Qwen2, `AutoTokenizer` ignores the saved class and rebuilds the
    tokenizer by that architecture's rules, unless the class is the folder's own.
    """
    tokens = tokenizer.convert_ids_to_tokens(range(0, len(tokenizer), 1 + len(tokenizer) // 50))
    texts = [" ".join(filter(None, tokens)), _PROBE]

    def reloads(candidate: PreTrainedTokenizerBase, folder: str) -> bool:
        config.save_pretrained(folder)
        candidate.save_pretrained(folder)
        with suppress(Exception):  # the wrong class may fail in any way
            again = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return bool(again(texts).input_ids == tokenizer(texts).input_ids)
        return False

    with TemporaryDirectory() as folder:
        if reloads(tokenizer, folder):
            return tokenizer
        SavedTokenizer.register_for_auto_class()
        saved = SavedTokenizer.from_pretrained(folder)
        require(
            reloads(saved, folder),
            f"Beside a {config.model_type} model, AutoTokenizer would load this tokenizer with "
            "other ids. Use the architecture's own tokenizer.",
        )
        return saved
