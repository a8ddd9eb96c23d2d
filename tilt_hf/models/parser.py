"""The biaffine dependency parser of Dozat and Manning (2017)."""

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

ROOT = "root"  # the root word's relation, in any case, unless the config has `root_relations`
Parse = tuple[list[int], list[str]]  # each word's head, counted from 1, and its relation


@dataclass
class DependencyParsingOutput(ModelOutput):
    """The output of the parser.

    Attributes:
        loss: The mean over words of the loss of the head plus the loss of the relation.
        arc_scores: [batch, dependent, head], and -inf where no arc can be. It is also `logits`.
            `Trainer` does not gather it, because its last axis differs between batches.
        parses: In eval mode, [batch, length, 2]: each word's head and relation id in the best tree,
            and -100 on special tokens and on padding.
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
    """A biaffine dependency parser.

    A sentence lies between a start token, which is the root, and an end token. `parse` takes plain
    words. `DataCollatorForDependencyParsing` makes the tensors that `forward` takes.

    Args:
        config: The encoder's shape, with the values that `parser_vocabulary` returns.

    Examples:
        >>> [(heads, relations)] = model.parse([["The", "cat", "sleeps"]], tokenizer)
    """

    accepts_loss_kwargs = True
    remote_classes: ClassVar = {"AutoModel": "TiltForDependencyParsing"}

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        arc, label = width * 5 // 3, max(1, width // 3)  # 500 and 100 at the paper's width
        self.tilt = TiltModel(config)
        self.roles = nn.Sequential(
            nn.Linear(width, 2 * arc + 2 * label), nn.LeakyReLU(0.1), Dropout(config.dropout)
        )
        self.role_sizes = [arc, arc, label, label]  # as a dependent and as a head, for each scorer
        self.arc_scorer = ZeroLinear(arc, arc)
        self.label_scorer = ZeroLinear(label, config.num_labels * (label + 1))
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
        """Score the arcs. It takes the arguments of `TiltModel.forward`, but for a cache.

        Args:
            heads: [batch, length] of each word's head, and -100 on special tokens and on padding.
            labels: [batch, length] of each word's relation, likewise.
            num_items_in_batch: The number of labels in the whole update, which `Trainer` passes.
            host_copy: The batch on the host, with which a step never waits for a GPU.
            references: The gold trees as the collator lays them out. They are returned unchanged,
                so that `Trainer` hands them to `compute_metrics` beside the parses.

        Returns:
            The scores of the arcs, the loss if there are labels, and in eval mode the best trees.

        Raises:
            IndexError: If an id is beyond the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the padding is not on the right, or only one of `heads` and `labels` is
                given.
        """
        if (heads is None) != (labels is None):
            raise ValueError(
                "Pass both heads and labels, or neither. Trainer keeps the labels from the model "
                "under label_smoothing_factor or compute_loss_func, so a parser cannot use those."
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
            places = (host_copy.get("heads", heads) != IGNORE).nonzero().T
            words = tuple(to_device(places, heads.device))
            relations = self._score_relations(as_dependent, as_head, words, heads[words])
            total = functional.cross_entropy(arcs[words], heads[words], reduction="sum")
            total = total + functional.cross_entropy(relations, labels[words], reduction="sum")
            count = len(relations)
            if host_copy.tensors:  # our own loop, in which every word has a label
                loss = divide_by_item_count(total, count, num_items_in_batch)
            else:
                loss = weighted_mean_loss(total, count, labels, num_items_in_batch)
        if self.training:
            return DependencyParsingOutput(loss, arcs, **recorded)
        parses = self._decode(arcs, as_dependent, as_head, packing)
        return DependencyParsingOutput(loss, arcs, parses, references, **recorded)

    def _score_arcs(self, tokens: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor]:
        """Return [batch, dependent, head], and each token's two vectors for the relations."""
        if not packing.is_padded_on_the_right:
            raise ValueError("The parser needs its padding on the right.")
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
        """Return [words, relations], for the one given head of each word."""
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
        """Return the heads and relations of each sentence of a collated batch."""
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
        """Find each sentence's best single-root tree, as the `parses` of the output."""
        sizes = packing.unpack(torch.ones_like(packing.rows)).sum(1) - 1  # the root and the words
        trees = best_trees(arcs.detach().cpu().numpy(), sizes.tolist())

        column = torch.arange(arcs.shape[1], device=arcs.device)
        words = ((column > 0) & (column < sizes[:, None])).nonzero(as_tuple=True)
        heads = torch.tensor([head for tree in trees for head in tree], device=arcs.device)
        scores = self._score_relations(as_dependent, as_head, words, heads)
        names = [self.config.id2label[index] for index in range(self.config.num_labels)]
        usual = [name for name in names if name.casefold() == ROOT]
        if roots := getattr(self.config, "root_relations", None) or usual:
            is_root = torch.tensor([name in roots for name in names], device=scores.device)
            scores = scores.masked_fill(is_root != (heads == 0)[:, None], -torch.inf)
        parses = heads.new_full((*arcs.shape[:2], 2), IGNORE)
        parses[words] = torch.stack([heads, scores.argmax(1)], dim=1)
        return parses

    def parse(
        self, sentences: Sequence[Sequence[str]], tokenizer: PreTrainedTokenizerBase
    ) -> list[Parse]:
        """Parse sentences, all in one batch.

        Args:
            sentences: Each sentence as a list of words.
            tokenizer: The parser's tokenizer.

        Returns:
            For each sentence, its words' heads, counted from 1 with 0 for the root, and relations.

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
    """Build the inputs. A word is looked up in lower case, and spelled as it is written."""
    if not all(words and not isinstance(words, str) and all(words) for words in sentences):
        raise ValueError("Each sentence must be a list of one or more words, none of them empty.")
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
