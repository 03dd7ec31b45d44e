"""A corpus in memory: its texts, or rows of tokens cut from them."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.nn.loss import IGNORED
from ringspan.training.corpora.control_tokens import TextTokenizer, kept_as_text
from ringspan.training.corpora.encoding import encode, is_chat
from ringspan.training.corpora.records import Conversation
from ringspan.training.corpora.sources import CorpusSource, find_source, holds_tokens
from ringspan.training.tokens.documents import Documents


def read_texts(path: str | Path, field: str = "text", **options: Any) -> Iterator[str]:
    """The documents of a corpus of prose, without the blank ones. The arguments are those of `tokenize`."""
    for record in find_source(path, **options).records(field):
        if isinstance(record, Conversation):
            raise ValueError(f"{record.where} holds messages, but text is needed here. Name a field with text in it.")
        yield "".join(record.blocks)


@dataclass(frozen=True)
class PackedRows:
    """Documents laid end to end and cut into equal sequences, in which they do not see each other.

    All tokens are in memory, which suits fine-tuning. For a large corpus, use `tokenize` and `PackedStream`.
    `len()` is the number of sequences.

    Attributes:
        tokens: The token IDs, [sequences, length].
        starts: True where a document begins, [sequences, length].
        mask: For chat data, true where a token is the assistant's, [sequences, length]. Otherwise None.
    """

    tokens: Tensor
    starts: Tensor
    mask: Tensor | None = None

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        tokenizer: Any,
        length: int,
        field: str = "text",
        *,
        format: str = "auto",
        split: str = "train",
        subset: str | None = None,
        control_tokens: bool = False,
    ) -> "PackedRows":
        """Tokenize a corpus and cut it into sequences.

        Args:
            path: A file, a folder, a glob, a URL, or a dataset on the Hub, as in `tokenize`.
            tokenizer: A Hugging Face tokenizer. Its end-of-text token, if it has one, closes each text.
            length: The sequence length.
            field: The field or column that holds the text, or a list of messages.
            format: The files' format, if their names do not tell it.
            split: Which split of a folder or of a dataset on the Hub is read.
            subset: Which configuration of a dataset on the Hub is read.
            control_tokens: Whether a string such as "<|im_start|>" in the data becomes that token. Else it stays text.

        Returns:
            The sequences, in the files' order. Tokens after the last full sequence are dropped. So are
            sequences of chat data in which the assistant does not speak, as they have no loss.

        Raises:
            ValueError: The data is missing, has a line that cannot be read, or has too few tokens for one sequence.
                The message names the file, and the line if one is at fault.
        """
        if holds_tokens(path):
            tokens, edges, mask = _stored(Documents.open(path))
        else:
            source = find_source(path, format, split, subset)
            as_text = kept_as_text(tokenizer, control_tokens)
            tokens, edges, mask = _encoded(source, TextTokenizer(tokenizer, as_text), field)
        if (total := len(tokens)) < length:
            raise ValueError(
                f"{path} has {total} tokens, too few for one sequence of {length}. Add text or shorten the sequences."
            )
        starts = torch.zeros(total + 1, dtype=torch.bool).index_fill(0, edges, True)
        tokens, starts = (each[: total - total % length].view(-1, length) for each in (tokens, starts))
        if mask is None:
            return cls(tokens, starts)
        mask = mask[: tokens.numel()].view(-1, length)
        if not (kept := (mask & ~starts)[:, 1:].any(1)).any():
            raise ValueError(
                f"{path} has no sequence of {length} tokens in which the assistant speaks. Add conversations."
            )
        return cls(tokens[kept], starts[kept], mask[kept])

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, rows: Tensor, device: str) -> dict[str, Tensor]:
        """Some of the sequences, as a causal language model's keyword arguments.

        A document that was cut at the end of a sequence goes on as a new document in the next one.

        Args:
            rows: The sequences' indices, in one dimension.
            device: Where the batch is put.

        Returns:
            `input_ids`, `position_ids` and `labels`, each [len(rows), length], and `cu_seq_lens_q`, the documents'
            edges in the flattened batch. Positions restart at each document, whose first token is no target.
            In chat data, only the assistant's tokens are.

        Raises:
            IndexError: There is no such sequence.
        """
        ids, columns = self.tokens[rows].long(), torch.arange(self.tokens.shape[1])
        positions = columns - (columns * self.starts[rows]).cummax(1).values
        ignored = positions == 0 if self.mask is None else (positions == 0) | ~self.mask[rows]
        batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(ignored, IGNORED)}
        # Positions alone would not restart the recurrences of a hybrid model.
        edges = pad(positions.flatten() == 0, (0, 1), value=True).nonzero()[:, 0]
        batch["cu_seq_lens_q"] = edges.int()
        return {name: tensor.to(device) for name, tensor in batch.items()}


def _stored(documents: Documents) -> tuple[Tensor, Tensor, Tensor | None]:
    """All tokens end to end, the documents' edges, and the mask if there is one."""
    whole = [(0, documents.tokens)]
    return documents.read(whole).int(), documents.edges, documents.read_mask(whole) if documents.has_mask else None


def _encoded(source: CorpusSource, tokenizer: TextTokenizer, field: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Tokenize a corpus in memory. Returns all tokens end to end, the documents' edges, and any mask."""
    tokens, edges, mask, chat = array("i"), [0], array("B"), is_chat(source, field)
    for piece in encode(source, tokenizer, field, chat):
        tokens.extend(piece.ids)
        mask.extend(piece.mask or ())
        if piece.ends_document:
            edges.append(len(tokens))
    ids, targets = (torch.from_numpy(numpy.asarray(each)) for each in (tokens, mask))
    return ids, torch.tensor(edges), targets.bool() if chat else None
