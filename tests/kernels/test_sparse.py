"""The sparse GPU kernel's call site, against strict stand-ins."""

import math
from dataclasses import replace

import pytest
import torch

from ringspan import Layout
from ringspan.kernels import choose_kernel, flash_mla
from ringspan.kernels.base import Scoring
from tests.support import sparse_stand_in
from tests.support.breadth import slow
from tests.support.dense import errors, random_inputs
from tests.support.indexed import indexed, needs_indexers
from tests.support.models import on_ring, plain_batch, shards_of
from tests.support.selection import dense_on_selection, random_selection, ring_on_selection

DOCS = [41, 1, 19]
SCORING = Scoring(0.04, selected=random_selection(DOCS, 7), keys_begin_with_values=True)


def latent_inputs(heads=4, rotary=64):
    q, k, v, grad = random_inputs(sum(DOCS), heads, 1, 512 + rotary, 512, dtype=torch.bfloat16)
    return q, k[..., :rotary], v, grad


@pytest.mark.parametrize(("heads", "rotary"), [(4, 64), slow(4, 0), slow(64, 0), slow(96, 64), slow(128, 64)])
def test_calls_are_exact(pretend_gpu, monkeypatch, heads, rotary):
    pretend_gpu(9, ["flash_mla"])
    inputs = latent_inputs(heads, rotary)
    choose_kernel(inputs[0], inputs[2], SCORING, "flash_mla")  # the self-check needs a single call
    monkeypatch.setattr(flash_mla, "_MOST_QUERIES", 8)
    results = ring_on_selection(inputs, Layout.zigzag(DOCS, 3), SCORING, kernel="flash_mla")
    assert (
        errors(results, dense_on_selection(inputs, SCORING)).nan_to_num(rotary).max() < torch.finfo(torch.bfloat16).eps
    )


def test_it_is_chosen_only_for_what_it_takes(pretend_gpu):
    q, _, v, _ = latent_inputs()

    def chosen(q=q, v=v, name="auto", **changes):
        return choose_kernel(q, v, replace(SCORING, **changes), name).name

    pretend_gpu(9, ["flash_mla"])
    assert chosen() == chosen(name="flash") == "flash_mla"  # that name is for the dense layers
    assert chosen(q.half(), v.half()) == chosen(dropout=0.1) == chosen(keys_begin_with_values=False) == "gathered"
    for generation, packages in (8, ["flash_mla"]), (9, []):
        pretend_gpu(generation, packages)
        assert chosen() == "gathered"


def test_a_changed_convention_fails_the_self_check(pretend_gpu, monkeypatch):
    def in_base_two(*args, **kwargs):
        out, largest, lse = sparse_stand_in.flash_mla_sparse_fwd(*args, **kwargs)
        return out, largest, lse / math.log(2)

    pretend_gpu(9, ["flash_mla"])
    monkeypatch.setattr(sparse_stand_in.MODULES["flash_mla"], "flash_mla_sparse_fwd", in_base_two)
    q, _, v, _ = latent_inputs()
    with pytest.warns(UserWarning, match="skips the flash_mla kernel"):
        assert choose_kernel(q, v, SCORING).name == "gathered"


@pytest.mark.slow
@needs_indexers
def test_a_model_with_deepseeks_widths_reaches_it(request):
    model, batch = (
        indexed("hy_v4", kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128, index_topk=64),
        plain_batch(),
    )
    request.getfixturevalue("pretend_gpu")(9, ["flash_mla"])  # only now, because loading needs the real `kernels`

    def play(sharded):
        shards = shards_of(sharded)
        with torch.autocast("cpu", torch.bfloat16):
            loss = sharded(**batch).loss
        loss.backward()
        return loss.item(), shards[0].attention.kernel_names

    assert on_ring(model, 2, play) == [(pytest.approx(model(**batch).loss.item(), rel=0.02), {"flash_mla"})] * 2
