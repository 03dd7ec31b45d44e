"""The comparison of `ringspan.generate` with the untouched model's `generate`."""

import copy
from contextlib import nullcontext

import torch

import ringspan
from ringspan.comm.in_process import play_ring
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.verify.compare import NoFloat32
from tests.support.models import padded_batch

WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def prompts(*lengths, seed=0):
    """Padded on the left."""
    batch = padded_batch(lengths, "left", seed)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def repeated(batch, rows):
    return {name: value[rows] for name, value in batch.items()}


def seeded(seed, generate, *args, **kwargs):
    """The result, and the generator's state afterwards."""
    torch.manual_seed(seed)
    return generate(*args, **kwargs), torch.get_rng_state()


def assert_same_generation(result, expected):
    assert result.sequences.equal(expected.sequences)
    for name in "logits", "scores":
        ours, theirs = torch.stack(result[name]), torch.stack(expected[name])
        kept = theirs.isfinite()  # top-k leaves -inf
        assert ours.isfinite().equal(kept)
        error = (ours[kept] - theirs[kept]).norm() / theirs[kept].norm()
        assert error <= 1e-5, f"{name} are off by {error:.1e}"


def on_each_rank(model, cp, play, **options):
    """`play(model, rank)` on each rank of a ring in this process."""
    copies = [copy.deepcopy(model) for _ in range(cp)]

    def run(transport):
        attach(copies[transport.rank], transport, Options(**options))
        return play(copies[transport.rank], transport.rank)

    with torch.random.fork_rng():
        return play_ring(cp, run)


def assert_generates(model, cp, options=None, **arguments):
    """Each rank has another seed, and all must give what the plain model gives under the first one's."""
    arguments = {"max_new_tokens": 8, **WITH_SCORES, **arguments}

    def play(own, rank):
        with NoFloat32() if own.dtype == torch.float64 else nullcontext():
            return seeded(rank, ringspan.generate, own, **arguments)

    results = on_each_rank(model, cp, play, **options or {})
    expected, random_state = seeded(0, copy.deepcopy(model).generate, **arguments)
    for result, _ in results:
        assert_same_generation(result, expected)
    assert results[0][1].equal(random_state)
    return expected
