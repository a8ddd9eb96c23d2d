"""The tokenizers of our own models: words, symbols, and ELMo's bytes."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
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
from tilt_hf.tokens import BOS, EOS, MASK, PAD, SPECIAL_TOKENS, UNK, UNK_ID, Ragged

WHITESPACE = r"[\s\x1c-\x1f]+"  # exactly what `str.split` splits on
_ATTACHED_ENDS = rf"\A{BOS}|{EOS}\z"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A number, one character of a script that has no spaces, a word, or a single mark.
_SYMBOL = rf"-?\d+|[{_UNSPACED}]\p{{M}}*|[\w&&[^{_UNSPACED}]]+|[^\w\s]"
_SYMBOLS = pre_tokenizers.Split(Regex(_SYMBOL), "removed", invert=True)
_START, _END, _PAD, _WORD_END = "<S>", "</S>", "<pad>", "</w>"
_PROBE = "It's 2024: the  Café's\n猫 WON'T pay $1,000."  # which tells tokenizers apart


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
    """As `symbol_tokenizer` cuts it. Python's own patterns would cut Hindi at each vowel sign."""
    return [symbol for symbol, _ in _SYMBOLS.pre_tokenize_str(text)]


def is_unspaced(text: str) -> bool:
    """Whether most of it is in a script that puts no spaces between words."""
    others = normalizers.Replace(Regex(f"[{_UNSPACED}]"), "").normalize_str(text)
    return 2 * len(others) < len(text)


def symbol_tokenizer(texts: Iterable[str], vocab_size: int | None) -> PreTrainedTokenizerFast:
    """Whole words and punctuation marks, but numbers digit by digit, since few of them repeat.

    A digit after a number's first is written `##7`, so that `15` is not `1 5`.
    """
    symbols = Counter(symbol for text in texts for symbol in symbols_of(text))
    numbers = {symbol for symbol in symbols if re.fullmatch(r"-?[0-9]+", symbol)}
    digits = ["-", *"0123456789", *(f"##{digit}" for digit in range(10))] if numbers else []
    counts = {
        word: count for word, count in symbols.items() if word not in numbers and word not in digits
    }
    tokens = [*SPECIAL_TOKENS, *digits, *commonest(repeated(counts), vocab_size)]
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


def commonest(counts: Mapping[str, int], limit: int | None) -> list[str]:
    """At most `limit` words, commonest first and ties in alphabetical order."""
    words = (word for word in counts if word not in SPECIAL_TOKENS)
    return sorted(words, key=lambda word: (-counts[word], word))[:limit]


def repeated(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in counts.items() if count > 1}


def corpus_tokenizer(sentences: Iterable[str], vocab_size: int | None) -> PreTrainedTokenizerFast:
    """A tokenizer of the `vocab_size` commonest words in `sentences`, or of all of them.

    If that leaves no word unknown, those seen once become so. Otherwise the unknown token would be
    scored without ever having been trained, at an arbitrary cost.
    """
    counts = Counter(word for sentence in sentences for word in sentence.split())
    words = commonest(counts, vocab_size)
    if UNK not in counts and len(words) == len(commonest(counts, None)):
        words = commonest(repeated(counts), None)
    return word_tokenizer(words)


def encode(tokenizer: PreTrainedTokenizerFast, sentences: Iterable[Sequence[str]]) -> Ragged:
    """The ids of sentences that are already words, without start and end tokens."""
    vocabulary = tokenizer.get_vocab()
    return Ragged.from_rows([vocabulary.get(word, UNK_ID) for word in row] for row in sentences)


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> Json:
    """The values of a model's config that follow from its tokenizer."""
    names = ("pad_token_id", "bos_token_id", "eos_token_id")
    return {"vocab_size": len(tokenizer)} | {name: getattr(tokenizer, name) for name in names}


def fills_table(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> bool:
    """Return whether the config's embeddings have a row for each token, and few rows to spare."""
    return 0.95 * config.vocab_size <= len(tokenizer) <= config.vocab_size


def start_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """What a text is scored after: the start token, or else the end token."""
    for name in ("bos", "eos", "cls"):
        if (found := getattr(tokenizer, f"{name}_token_id")) is not None:
            return found
    raise TiltError("This tokenizer has no start or end token, which a text is scored after.")


def plain_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """With no token added. Text that spells a special token stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return tokenizer(texts, return_attention_mask=False, **options)["input_ids"]


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a digest of what decides the ids of a text."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    # Splitting off a start or end token that a tool has attached changes the id of no word.
    steps = (rules.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if len(steps) == 2 and steps[0].get("pattern") == {"Regex": _ATTACHED_ENDS}:
        rules["pre_tokenizer"] = steps[1]
    parts = [rules.get(name) for name in ("normalizer", "pre_tokenizer", "model")]
    return value_digest([parts, tokenizer.get_vocab(), start_id(tokenizer), tokenizer.eos_token_id])


def elmo_tokenizer() -> PreTrainedTokenizerFast:
    """The UTF-8 bytes of each word, with another id for its last byte."""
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
    """It gives the ids that its `tokenizer.json` does."""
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


def reloadable(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> PreTrainedTokenizerBase:
    """The tokenizer in a form that gives the same ids once it is saved beside `config`.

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
        own = SavedTokenizer.from_pretrained(folder)
        require(
            reloads(own, folder),
            f"Beside a {config.model_type} model, AutoTokenizer would load this tokenizer with "
            "other ids. Use the architecture's own tokenizer.",
        )
        return own
