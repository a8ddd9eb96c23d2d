"""This module defines the biaffine dependency parser of Dozat and Manning (2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import read_extra_arguments, select_input
from .characters import UNKNOWN_CHARACTER
from .configuration_tilt import TiltConfig
from .encoder import OutputRecorder, TiltModel, TiltPreTrainedModel
from .layers import Dropout, ZeroLinear
from .loss import divide_by_item_count, weighted_mean_loss
from .packing import IGNORE, NO_COPY, HostCopy, Packing, to_device
from .spanning_tree import best_trees

# This is the root word's relation, in upper or lower case, unless the config sets `root_relations`.
ROOT = "root"
Parse = tuple[list[int], list[str]]  # each word's head, counted from 1, and its relation


@dataclass
class DependencyParsingOutput(ModelOutput):
    """The output of `TiltForDependencyParsing`.

    Attributes:
        loss: The cross-entropy of a word's head plus that of its relation, averaged over the words.
        arc_scores: The score of each arc as [batch, dependent, head], with -inf for impossible
            arcs. `logits` is another name for it. `Trainer` does not gather it, because its last
            axis differs between batches.
        parses: In eval mode, each word's head and relation id in the best tree, as [batch, length,
            2]. Special tokens and padding have -100.
        references: In eval mode, the `references` that were passed in.
    """

    loss: Tensor | None = None
    arc_scores: Tensor | None = None
    parses: Tensor | None = None
    references: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None

    @property
    def logits(self) -> Tensor | None:
        return self.arc_scores


class TiltForDependencyParsing(TiltPreTrainedModel):
    """A biaffine dependency parser on top of a tilt_hf encoder.

    Each sentence is placed between a start token, which acts as the root, and an end token. Call
    `parse` to parse lists of words. For training, `DataCollatorForDependencyParsing` builds the
    tensors that `forward` takes.

    Args:
        config: The encoder's type and sizes, with the values that `parser_vocabulary` returns.

    Examples:
        >>> from transformers import AutoTokenizer
        >>> from tilt_hf import TiltForDependencyParsing
        >>> model = TiltForDependencyParsing.from_pretrained("runs/parser")
        >>> tokenizer = AutoTokenizer.from_pretrained("runs/parser")
        >>> [(heads, relations)] = model.parse([["The", "cat", "sleeps"]], tokenizer)
    """

    accepts_loss_kwargs = True
    remote_classes: ClassVar = {"AutoModel": "TiltForDependencyParsing"}

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        arc_size = width * 5 // 3  # 500 at the paper's width
        label_size = max(1, width // 3)  # 100 at the paper's width
        self.tilt = TiltModel(config)
        self.roles = nn.Sequential(
            nn.Linear(width, 2 * arc_size + 2 * label_size),
            nn.LeakyReLU(0.1),
            Dropout(config.dropout),
        )
        # Each of the two scorers gets one vector for a word as a dependent, and one as a head.
        self.role_sizes = [arc_size, arc_size, label_size, label_size]
        self.arc_scorer = ZeroLinear(arc_size, arc_size)
        self.label_scorer = ZeroLinear(label_size, config.num_labels * (label_size + 1))
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        spellings: Tensor | None = None,
        spelling_ids: Tensor | None = None,
        heads: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        host_copy: HostCopy = NO_COPY,
        references: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> DependencyParsingOutput:
        """Score every possible arc, and in eval mode also find each sentence's best tree.

        It takes the arguments of `TiltModel.forward` except for the cache, and the following ones.

        Args:
            heads: The position of each word's head, as [batch, length], with -100 on special tokens
                and on padding.
            labels: The id of each word's relation, in the same layout as `heads`.
            num_items_in_batch: The number of labels in all the batches of this optimizer step.
                `Trainer` passes it.
            host_copy: A CPU copy of the batch. tilt_hf's training loops pass it, so that a step
                never has to wait for the GPU.
            references: The gold trees from the collator. They are returned unchanged, so that
                `Trainer` passes them to `compute_metrics` with the parses.

        Returns:
            The scores of the arcs, the loss if there are labels, and in eval mode the best trees.

        Raises:
            IndexError: If a token id is not below the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the padding is not on the right, or only one of `heads` and `labels` is
                given.
        """
        if (heads is None) != (labels is None):
            raise ValueError(
                "The parser needs both heads and labels, or neither. If you use Trainer, do not "
                "set label_smoothing_factor or compute_loss_func, because Trainer then removes "
                "the labels from the model's inputs."
            )
        inputs = select_input(input_ids, inputs_embeds)
        tokens, packing, recorded = self._encode_rows(
            OutputRecorder(self.config, output_attentions, output_hidden_states),
            host_copy,
            input_ids=input_ids,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            spellings=spellings,
            spelling_ids=spelling_ids,
            position_ids=read_extra_arguments(self, inputs, position_ids, kwargs),
        )
        arcs, as_dependent, as_head = self._score_arcs(tokens, packing)
        loss = None
        if heads is not None and labels is not None:
            word_positions = (host_copy.get("heads", heads) != IGNORE).nonzero().T
            words = tuple(to_device(word_positions, heads.device))
            relations = self._score_relations(as_dependent, as_head, words, heads[words])
            total = functional.cross_entropy(arcs[words], heads[words], reduction="sum")
            total = total + functional.cross_entropy(relations, labels[words], reduction="sum")
            count = len(relations)
            if host_copy.tensors:  # In tilt_hf's own training loop, every word has a label.
                loss = divide_by_item_count(total, count, num_items_in_batch)
            else:
                loss = weighted_mean_loss(total, count, labels, num_items_in_batch)
        if self.training:
            return DependencyParsingOutput(loss, arcs, **recorded)
        parses = self._decode(arcs, as_dependent, as_head, packing)
        return DependencyParsingOutput(loss, arcs, parses, references, **recorded)

    def _score_arcs(self, tokens: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor]:
        """Score each token as the syntactic head of each other token, as [batch, dependent, head].

        It also returns two vectors for each token, one as a dependent and one as a head, from which
        an arc's relation label is scored later.
        """
        if not packing.is_padded_on_the_right:
            raise ValueError("The parser needs right-padded batches. Use padding_side='right'.")
        dependent, head, *for_relations = self.roles(tokens).split(self.role_sizes, dim=-1)
        dependent = self.arc_scorer(dependent)
        with torch.autocast(tokens.device.type, enabled=False):
            arcs = packing.unpack(dependent.float()) @ packing.unpack(head.float()).mT
        can_head = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
        can_head.index_fill_(0, packing.followed, True)  # all but the end token
        is_self = torch.eye(arcs.shape[1], dtype=torch.bool, device=tokens.device)
        arcs = arcs.masked_fill(is_self | ~packing.unpack(can_head)[:, None, :], -torch.inf)
        as_dependent, as_head = map(packing.unpack, for_relations)
        return arcs, as_dependent, as_head

    def _score_relations(
        self, as_dependent: Tensor, as_head: Tensor, words: tuple[Tensor, ...], heads: Tensor
    ) -> Tensor:
        """Score each dependency label for the arc between a word and its head.

        The result is [words, relations].
        """
        rows, columns = (index + words[0] * as_head.shape[1] for index in (words[1], heads))
        dependent = self.label_scorer(as_dependent.flatten(0, 1).index_select(0, rows))
        head = functional.pad(as_head.flatten(0, 1).index_select(0, columns), (0, 1), value=1)
        return (dependent.unflatten(1, (-1, head.shape[1])) * head[:, None]).sum(2).float()

    @torch.no_grad()
    def predict(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        spellings: Tensor | None = None,
        spelling_ids: Tensor | None = None,
    ) -> list[Parse]:
        """Parse a batch that `DataCollatorForDependencyParsing` has turned into tensors.

        Args:
            input_ids: The token ids, as [batch, length].
            attention_mask: A [batch, length] mask with 0 on padding, which must be on the right.
            spellings: The character ids of the batch's distinct words, if the model reads them.
            spelling_ids: Each token's row in `spellings`, as [batch, length].

        Returns:
            For each sentence, a list of its words' heads and a list of their relations. Heads count
                from 1, and 0 is the root.

        Raises:
            ValueError: If the padding is not on the right, or the model needs the spellings and
                they are missing.
        """
        tokens, packing, _ = self._encode_rows(
            input_ids=input_ids,
            attention_mask=attention_mask,
            spellings=spellings,
            spelling_ids=spelling_ids,
        )
        parses = self._decode(*self._score_arcs(tokens, packing), packing)
        return named_parses(parses, self.config)

    @torch.no_grad()
    def _decode(
        self, arcs: Tensor, as_dependent: Tensor, as_head: Tensor, packing: Packing
    ) -> Tensor:
        """Return each sentence's best dependency tree in which only one word depends on the root.

        The result is [batch, length, 2], and holds each word's head and relation id.
        """
        sizes = packing.unpack(torch.ones_like(packing.rows)).sum(1) - 1  # the root and the words
        trees = best_trees(arcs.detach().cpu().numpy(), sizes.tolist())

        column = torch.arange(arcs.shape[1], device=arcs.device)
        words = ((column > 0) & (column < sizes[:, None])).nonzero(as_tuple=True)
        heads = torch.tensor([head for tree in trees for head in tree], device=arcs.device)
        scores = self._score_relations(as_dependent, as_head, words, heads)
        names = [self.config.id2label[index] for index in range(self.config.num_labels)]
        default_roots = [name for name in names if name.casefold() == ROOT]
        if roots := getattr(self.config, "root_relations", None) or default_roots:
            is_root = torch.tensor([name in roots for name in names], device=scores.device)
            scores = scores.masked_fill(is_root != (heads == 0)[:, None], -torch.inf)
        parses = heads.new_full((*arcs.shape[:2], 2), IGNORE)
        parses[words] = torch.stack([heads, scores.argmax(1)], dim=1)
        return parses

    def parse(
        self, sentences: Sequence[Sequence[str]], tokenizer: PreTrainedTokenizerBase
    ) -> list[Parse]:
        """Parse sentences that are already split into words, all in one batch.

        Args:
            sentences: Each sentence as a list of words.
            tokenizer: The parser's tokenizer.

        Returns:
            For each sentence, a list of its words' heads and a list of their relations. Heads count
            from 1, and 0 is the root.

        Raises:
            ValueError: If a sentence is a string, is empty, or has an empty word.
        """
        batch = parser_inputs(sentences, tokenizer, self.config.characters)
        return self.predict(**{name: part.to(self.device) for name, part in batch.items()})


def named_parses(parses: Tensor, config: TiltConfig) -> list[Parse]:
    """Turn the `parses` of the model's output into each sentence's heads and relation names."""
    sentences = [[word for word in row if word[0] != IGNORE] for row in parses.tolist()]
    return [
        ([head for head, _ in words], [config.id2label[relation] for _, relation in words])
        for words in sentences
    ]


def parser_inputs(
    sentences: Sequence[Sequence[str]], tokenizer: PreTrainedTokenizerBase, characters: str | None
) -> dict[str, Tensor]:
    """Turn sentences, given as lists of words, into the parser's input tensors.

    A word's id is looked up in lower case, but its characters keep their case.
    """
    if not all(words and not isinstance(words, str) and all(words) for words in sentences):
        raise ValueError(
            "Each sentence to parse must be a non-empty list of non-empty words, such as ['The', "
            "'cat', 'sleeps']."
        )
    forms = list(dict.fromkeys(word for words in sentences for word in words))
    form_ids = {form: index for index, form in enumerate(forms, 1)}  # 0 is for special tokens
    rows = [torch.tensor([0, *(form_ids[word] for word in words), 0]) for words in sentences]
    spelling_ids = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])

    word_ids = tokenizer.convert_tokens_to_ids([form.lower() for form in forms])
    input_ids = torch.tensor([tokenizer.pad_token_id, *word_ids])[spelling_ids]
    input_ids[:, 0] = tokenizer.bos_token_id
    input_ids[torch.arange(len(rows)), lengths - 1] = tokenizer.eos_token_id
    mask = torch.arange(input_ids.shape[1]) < lengths[:, None]
    batch = {"input_ids": input_ids, "attention_mask": mask.long()}
    if characters is None:
        return batch

    ids = {character: index for index, character in enumerate(characters, 2)}
    spelled = [UNKNOWN_CHARACTER] + [ids.get(c, UNKNOWN_CHARACTER) for form in forms for c in form]
    sizes = torch.tensor([1, *map(len, forms)])
    real = torch.arange(int(sizes.max())) < sizes[:, None]
    spellings = torch.zeros_like(real, dtype=torch.long).masked_scatter(real, torch.tensor(spelled))
    return batch | {"spellings": spellings, "spelling_ids": spelling_ids}
