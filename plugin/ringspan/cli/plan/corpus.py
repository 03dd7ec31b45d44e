"""A typical packed row of a user's corpus or token folder."""

import random
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer

from ringspan.training.tokens.documents import Documents
from ringspan.training.tokens.token_folder import is_token_folder

_SAMPLED_CHARACTERS, _TOKENIZED_CHARACTERS = 2**26, 2**18
_SAMPLED_DOCUMENTS = 2**16
_ROWS = 256


def corpus_lengths(path: str, model: str, field: str, format: str) -> list[int]:
    """A sample of the documents' lengths in tokens."""
    if not path.startswith("hf://") and is_token_folder(path):
        documents = Documents.open(path)
        numbers = range(0, documents.count, -(-documents.count // _SAMPLED_DOCUMENTS))
        return [int(documents.spans(number, 1).diff()) for number in numbers]
    # Only here, so that `ringspan check` and the rest of `ringspan plan` run without the packages that read corpora.
    from ringspan.training.corpora.texts import read_texts

    sizes, characters, beginnings = [], 0, ""
    for text in islice(read_texts(path, field, format=format), _SAMPLED_DOCUMENTS):
        sizes.append(len(text))
        characters += len(text)
        beginnings += text[: min(_TOKENIZED_CHARACTERS - len(beginnings), _TOKENIZED_CHARACTERS // 16)]
        if characters > _SAMPLED_CHARACTERS:
            break
    if not sizes:
        raise ValueError(f"{path} has no documents.")
    # Tokenizing them all would take longer than the whole plan, so a part gives the tokens for each character.
    rate = len(_tokenizer(model)(beginnings, verbose=False).input_ids) / len(beginnings)
    return [round(rate * size) + 1 for size in sizes]


def _tokenizer(model: str) -> AutoTokenizer:
    try:
        tokenizer = AutoTokenizer.from_pretrained(Path(model).parent if Path(model).is_file() else model)
    except Exception:  # each tokenizer's class fails in its own way
        tokenizer = None
    if tokenizer is None or not tokenizer("text", add_special_tokens=False).input_ids:
        raise ValueError(f"{model} has no tokenizer to measure the corpus with. Give a token folder, or lengths.")
    return tokenizer


def typical_row(lengths: list[int], tokens: int, most_documents: int) -> list[int]:
    """Of some rows of shuffled documents, the one whose attention takes nearest to the mean work."""
    if tokens * len(lengths) > most_documents * sum(lengths):
        raise ValueError(f"A sequence would hold more than {most_documents:,} documents, the planner's limit.")
    generator, left_over = random.Random(0), 0
    rows: list[list[int]] = []
    while len(rows) < _ROWS and sum(len(row) for row in rows) < 4 * most_documents:
        row, room = [], tokens
        while room:
            length = left_over or generator.choice(lengths)  # a document that is cut goes on in the next row
            row.append(min(length, room))
            room, left_over = room - row[-1], length - row[-1]
        rows.append(row)
    work = [sum(length**2 for length in row) for row in rows]
    mean = sum(work) / len(work)
    return rows[min(range(len(rows)), key=lambda row: abs(work[row] - mean))]
