"""The quick look at a batch, which must spare the search where it can, and never where there is enough to share."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence

from ringspan_patches.features.prefixes.search import find_forest, may_save_enough
from ringspan_patches.model.batch import read_batch
from ringspan_patches.model.documents import PlainModel
from tests.support.models import plain_batch
from tests.support.prefixes import random_documents


def batch_of(ids):
    inputs, plain = {"input_ids": ids, "attention_mask": ids != -1}, PlainModel(False, False, True)
    return read_batch(inputs, lambda _, real: torch.arange(real.shape[1]).expand_as(real), plain)


def test_a_chat_templates_header_starts_no_search():
    ids = plain_batch(16, 600)["input_ids"]
    ids[:, :50] = ids[0, :50]
    assert not may_save_enough(batch_of(ids), ids)


def test_no_forest_is_overlooked():
    answers = set()
    for seed in range(100):
        rng = random.Random(seed)
        tail = rng.choice([0, 30, 300])
        rows = [row + rng.choices(range(1000), k=rng.randint(0, tail)) for row in random_documents(rng, 100)]
        ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-1)
        answers.add((may_save_enough(batch := batch_of(ids), ids), find_forest(batch, [ids]) is not None))
    assert answers == {(False, False), (True, False), (True, True)}
