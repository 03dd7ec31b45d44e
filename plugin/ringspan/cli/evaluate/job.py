"""All that can be read and checked without weights, so that bad input ends the command before the long work."""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ringspan.cli.evaluate.documents import LongestDocuments
from ringspan.cli.evaluate.models import ModelSource, has_positions_for, trained_context
from ringspan.cli.evaluate.needles import Needle, NeedleMaker
from ringspan.cli.plan.lengths import format_length

_WITHOUT_A_TRAINED_CONTEXT = 8192
_DEFAULT_ON_A_CPU = 2048  # longer prompts take minutes each
_SHORTEST_DEFAULT = 256  # a chat template, a needle and its question fit with room to spare
_ANSWER_TOKENS = 8  # at most: six digits, and what may be joined to the first
_LONGEST = 2**26


@dataclass(frozen=True, eq=False)
class Subject:
    """One model, and the rows that it is measured on."""

    source: ModelSource
    dtype: str
    trained_context: int | None
    uses_chat_template: bool
    documents: list[Tensor]
    needles: list[Needle]


@dataclass(frozen=True, eq=False)
class EvalJob:
    """What every rank needs to know."""

    subjects: list[Subject]
    lengths: list[int]  # ascending; documents are cut at the last
    depths: list[int]
    seed: int
    data: str | None
    output: Path
    tokenizers_differ: bool


def prepare(args: argparse.Namespace, device: str) -> EvalJob:
    """Read and check the inputs. Raises ValueError for bad ones, and UnsupportedError for a refused config."""
    try:
        options = {"format": args.format, "split": args.split, "subset": args.subset}
        corpus = args.data and LongestDocuments(args.data, args.field, args.documents, args.control_tokens, **options)
    except OSError as error:
        raise ValueError(
            f"Cannot read {args.data}: {error.strerror or error}. Give --data that you may read."
        ) from error
    dtype = args.dtype or ("float32" if device == "cpu" else None)
    names = [name for name in (args.model, args.other_model) if name is not None]
    sources = [ModelSource(name, args.trust_remote_code, dtype) for name in names]
    blanks, tokenizers = [source.blank() for source in sources], [source.tokenizer() for source in sources]
    vocabularies_differ = tokenizers[0].get_vocab() != tokenizers[-1].get_vocab()
    if vocabularies_differ and corpus and corpus.is_tokenized:
        raise ValueError(f"{args.data} holds one tokenizer's tokens, but the models have two. Give the text as --data.")
    lengths = args.lengths or _default_lengths(blanks, device)
    if not 2 <= lengths[-1] <= _LONGEST:
        raise ValueError(f"The longest of --lengths must be from 2 to {format_length(_LONGEST)}, not {lengths[-1]:,}.")

    subjects = []
    for source, blank, tokenizer in zip(sources, blanks, tokenizers, strict=True):
        documents = corpus.tokens(tokenizer, lengths[-1]) if corpus else []
        chat = bool(args.needles and tokenizer.chat_template) and not args.no_chat_template
        try:
            needles = _needles(tokenizer, documents, chat, lengths, args)
            _check_rows(blank, documents, needles)
        except ValueError as error:
            raise ValueError(f"Cannot measure {source.name}. {error}") from error
        dtype = str(blank.dtype).removeprefix("torch.")
        subjects.append(Subject(source, dtype, trained_context(blank), chat, documents, needles))
    # One vocabulary may still be used in two ways, as with and without BOS.
    tokenizers_differ = vocabularies_differ or not all(map(torch.equal, subjects[0].documents, subjects[-1].documents))
    return EvalJob(subjects, lengths, args.depths, args.seed, args.data, args.output, tokenizers_differ)


def _default_lengths(blanks: list[Any], device: str) -> list[int]:
    """The longest trained context, and its half, quarter and eighth."""
    contexts = [trained_context(blank) or _WITHOUT_A_TRAINED_CONTEXT for blank in blanks]
    longest = min(max(contexts), _DEFAULT_ON_A_CPU) if device == "cpu" else max(contexts)
    lengths = {longest >> halvings for halvings in (1, 2, 3) if longest >> halvings >= _SHORTEST_DEFAULT}
    for blank, context in zip(blanks, contexts, strict=True):
        if not has_positions_for(blank, longest + _ANSWER_TOKENS):
            longest = context - _ANSWER_TOKENS
    return [*sorted(length for length in lengths if length < longest), longest]


def _needles(
    tokenizer: Any, documents: list[Tensor], chat: bool, lengths: list[int], args: argparse.Namespace
) -> list[Needle]:
    if not args.needles:
        return []
    maker = NeedleMaker(tokenizer, documents, args.seed, chat)
    return [maker.make(*place) for place in product(lengths, args.depths, range(args.needles))]


def _check_rows(blank: Any, documents: list[Tensor], needles: list[Needle]) -> None:
    """Check all sequences up front. Under FSDP, one that a replica rejected would leave the others waiting."""
    if not has_positions_for(blank, longest := max([*map(len, documents), *map(len, needles)])):
        raise ValueError(
            f"It has learned only {trained_context(blank)} positions, but the longest sequence takes {longest}"
            f"{', with its answer' * bool(needles)}. Ask for shorter --lengths."
        )
    tokens = [*documents, *(needle.haystack for needle in needles[:1])]
    tokens += [torch.tensor(each.opening + each.sentence + each.question + each.answer) for each in needles]
    vocabulary = blank.config.get_text_config().vocab_size
    for ids in tokens:
        if outside := ids[(ids < 0) | (ids >= vocabulary)].tolist():
            raise ValueError(
                f"Its vocabulary has {vocabulary} tokens, but the text has token {outside[0]}. "
                "Use the model's own tokenizer."
            )
