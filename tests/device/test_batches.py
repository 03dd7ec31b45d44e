"""What the host knows of a batch on the device: it waits once, and a bad batch raises on every rank in time."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import ringspan
from ringspan import RingError, UnsupportedError
from tests.device.common import on_device, on_host, waits_of
from tests.device.features import FEATURES, padded, stock_loss
from tests.support import devices
from tests.support.models import assert_same, padded_batch, plain_batch, step, tiny_model


def on_the_ring(data_parallel="fsdp", **options):
    return ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2), data_parallel, **options)


def count_waits(name, data_parallel, place):
    model, batch = on_the_ring(data_parallel), place(FEATURES[name].batch())
    stock_loss(model, batch).backward()
    waits = waits_of(lambda: stock_loss(model, batch).backward())
    return len(waits.places), waits.in_the_layers


@pytest.mark.simulated_only
@pytest.mark.parametrize("name", ["one sequence", "packed", "padded", "shared prefixes"])
def test_the_host_waits_once_before_the_layers_and_never_for_a_batch_that_it_has(device, ranks, name):
    assert ranks(2, count_waits, name, "fsdp", on_device) == [(1, [])] * 2
    for data_parallel in "fsdp", "ddp":
        assert ranks(2, count_waits, name, data_parallel, dict) == [(0, [])] * 2


def check_edited_batches(mode):
    """One buffer serves batch after batch, filled in a way that leaves no trace. And a hook edits the mask in place."""

    def hide_a_token(decoder, args, kwargs):
        kwargs["attention_mask"][0, 3] = 0

    plain, model = tiny_model(), on_the_ring()
    for each in plain, model:
        each.model.register_forward_pre_hook(hide_a_token, with_kwargs=True)
    with mode():
        buffers = on_device(padded_batch([9, 20], "right"))
        for lengths in [20, 9], [14, 20]:
            batch = padded_batch(lengths, "right")
            batch["labels"][0, 4] = -100
            for name, values in batch.items():
                buffers[name].data.copy_(values)
            assert_same({"loss": model(**buffers).loss.cpu()}, {"loss": plain(**batch).loss})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_host_s_copy_of_a_batch_is_never_stale(device, ranks, mode):
    ranks(2, check_edited_batches, mode)


def check_bad_batches():
    model = on_the_ring(outputs="sharded")

    def with_one(name, value):
        batch = plain_batch(1, 3000)
        batch[name][0, 2077] = value
        return on_device(batch)

    for name in "input_ids", "labels":
        with pytest.raises(RingError, match=f"differ in {name}"):
            model(**with_one(name, 5 + 100000 * dist.get_rank()))  # outside the vocabulary too
    for count in 10 + dist.get_rank(), on_device(torch.tensor(100.0 + dist.get_rank())):
        with pytest.raises(RingError, match="differ in num_items_in_batch"):
            model(**plain_batch(), num_items_in_batch=count)
    with pytest.raises(ValueError, match="not additive"):
        model(padded()["input_ids"], attention_mask=(padded()["attention_mask"] - 1) * 1e9)
    with pytest.raises(ValueError, match="input_ids holds 97, outside"):
        model(**with_one("input_ids", 97))

    model, batch = on_the_ring(outputs="sharded"), on_device(plain_batch())
    with pytest.raises(ValueError, match="labels holds -1, outside"):
        model(**batch | {"labels": torch.full_like(batch["labels"], -1)})

    model = on_the_ring(outputs="sharded")
    with pytest.raises(IndexError, match="Target 97 is out of bounds"):
        cross_entropy(model(batch["input_ids"]).logits[0], batch["labels"][0].clamp(min=97)).backward()
    # A backward that raised has skipped FSDP's last wait, and the model is dropped next.
    torch.get_device_module(devices.current()).synchronize()

    for outputs in "whole", "sharded":
        model, batch = on_the_ring(outputs=outputs, skip_padding=True), on_device(padded())
        with pytest.raises(UnsupportedError, match="depends on outputs at padding"):
            model(batch["input_ids"], batch["attention_mask"]).logits.exp().mean().backward()
        torch.get_device_module(devices.current()).synchronize()


def test_a_bad_batch_raises_on_every_rank_before_the_backward_returns(device, ranks):
    ranks(2, check_bad_batches)


def check_skipping_a_refused_batch():
    model, batch = on_the_ring(), plain_batch()
    model(**batch).loss.backward()
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model(batch["input_ids"] + 97)
    assert_same(on_host(step(model, batch)), step(tiny_model(), batch))
    scores = [
        ringspan.token_logprobs(model, input_ids=batch["input_ids"].to(kind)) for kind in (torch.int32, torch.long)
    ]
    assert scores[0].equal(scores[1])


def test_training_goes_on_after_a_refused_batch(device, ranks):
    ranks(2, check_skipping_a_refused_batch)


def check_without_gloo():
    gloo = dist.ProcessGroupGloo

    def failing_on_one_rank(*arguments):
        link = gloo(*arguments)
        link.barrier().wait()
        if dist.get_rank() == 1:
            raise RuntimeError("Connection refused")
        return mock.Mock()

    model, batch = on_the_ring(), padded()
    with mock.patch.object(dist, "ProcessGroupGloo", failing_on_one_rank), pytest.warns(match="GLOO_SOCKET_IFNAME"):
        result = step(model, on_device(batch))
    assert_same(on_host(result), step(tiny_model(), batch))


def test_ranks_that_gloo_cannot_connect_agree_by_way_of_the_device(device, ranks):
    if device.type == "cpu":
        pytest.skip("the ring itself is on gloo")
    ranks(2, check_without_gloo)
