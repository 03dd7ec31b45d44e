"""Tiny models, batches, and the comparison of a parallelized model with the untouched one."""

import copy
import tempfile
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from ringspan.comm.in_process import play_ring
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ring_of

VOCABULARY = 97
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # near-uniform attention would hide mask errors
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


_loaded = {}


def tiny_model(kind="llama", auto=AutoModelForCausalLM, attention="eager", **changes):
    """As users hold one: loaded from files, and switched to training. It has the same weights in every process."""
    key = repr((kind, auto, attention, changes))
    if key not in _loaded:
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **copy.deepcopy(TINY | changes))
        built = auto.from_config(config, attn_implementation=attention)
        _loaded[key] = saved_and_loaded(built), torch.get_rng_state()
    model, random_state = _loaded[key]
    torch.set_rng_state(random_state)  # for adapters and new heads
    return copy.deepcopy(model).train()


def saved_and_loaded(model):
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
        with patch.object(dist, "is_initialized", lambda: False):  # or only rank 0 would write
            model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder, attn_implementation=model.config._attn_implementation)
        return copy.deepcopy(loaded)  # no longer backed by the files


def switch_modes(model):
    """To the other mode and back, as around an evaluation. transformers then resets the forwards of some layers."""
    mode = model.training
    return model.train(not mode).train(mode)


def plain_batch(rows=1, length=40, seed=0):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.clone()}


def packed_batch(docs, seed=0):
    """With use_cache=False, which the plain model needs in order to keep the documents apart."""
    batch, positions = plain_batch(1, sum(docs), seed), torch.cat([torch.arange(n) for n in docs])[None]
    batch["labels"][positions == 0] = -100
    return batch | {"position_ids": positions, "use_cache": False}


def padded_batch(lengths, side, seed=0):
    batch = plain_batch(len(lengths), max(lengths), seed)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    batch["input_ids"][~mask] = 0
    batch["labels"][~mask | (mask.cumsum(1) == 1)] = -100
    return batch | {"attention_mask": mask.long()}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return {name: whole(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}


def step(model, batch):
    """The loss and every gradient. `batch` may also be a function from the model to a loss."""
    switch_modes(model).zero_grad()
    loss = batch(model) if callable(batch) else model(**batch).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def mean(results):
    return {name: sum(result[name] for result in results) / len(results) for name in results[0]}


def averaged_over_world(result):
    for tensor in result.values():
        dist.all_reduce(tensor)
    return {name: tensor / dist.get_world_size() for name, tensor in result.items()}


def errors_of(result, expected):
    """Each tensor's error, and the scale to hold it to, which is its own norm. A gradient that is all rounding
    error, like a key bias's, is held to a hundredth of the largest one instead."""
    assert result.keys() == expected.keys(), f"Only on one side: {sorted(result.keys() ^ expected.keys())}"
    floor = 0.01 * max((x.norm() for name, x in expected.items() if name != "loss"), default=0)
    return {name: ((result[name] - x).norm(), max(x.norm(), floor)) for name, x in expected.items()}


def worst_error(result, expected):
    return max(error / scale for error, scale in errors_of(result, expected).values())


def assert_same(result, expected, tolerance=1e-5):
    for name, (error, scale) in errors_of(result, expected).items():
        assert error <= tolerance * scale, f"{name} is off by {error / scale:.1e}, and {tolerance:.1e} is allowed"


def on_ring(model, cp, play, **options):
    """`play(model)` on each rank of a ring in this process."""
    copies = [copy.deepcopy(model) for _ in range(cp)]

    def run(transport):
        attach(copies[transport.rank], transport, Options(**options))
        return play(copies[transport.rank])

    with torch.random.fork_rng():
        return play_ring(cp, run)


def shards_of(model):
    """A list that gets this rank's shard in each forward of a model that is on a ring."""

    class Watcher(Feature):
        def after_layers(self, step, shard):
            shards.append(shard)

    shards = []
    ring_of(model).add(Watcher())
    return shards


def assert_exact(model, batch, cp, reference=None, **options):
    """The ring gives what the untouched model gives on `reference`, by default the same batch."""
    results = on_ring(model, cp, lambda sharded: step(sharded, batch), **options)
    assert all(result["loss"] == results[0]["loss"] for result in results)
    assert_same(mean(results), step(model, reference or batch))
