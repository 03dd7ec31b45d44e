"""Counting the host's waits in one forward and backward, on the simulated device. The batch is on the device."""

import copy
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy, kl_div

import ringspan
from tests import simulated
from tests.device.common import on_device
from tests.support.media import media_batch, media_model
from tests.support.models import packed_batch, padded_batch, plain_batch, tiny_model
from tests.support.prefixes import GROUP, shared_batch


class Waits(NamedTuple):
    places: list[str]
    in_the_layers: list[str]  # those of them from the first attention kernel to the end of the backward


def counted(log):
    """A wait at the very end, for an event from before the layers, leaves the device all its work. It is left out."""
    attention = [number for number, name in enumerate(log.launches) if "attention" in name] or [len(log.launches)]
    waits = [wait for wait in log.waits if not wait.awaited <= attention[0] <= attention[-1] < wait.launched]
    return Waits(list(map(str, waits)), [str(wait) for wait in waits if wait.launched > attention[0]])


def of_a_later_step(step):
    """The first steps also probe the model and check the kernels."""
    step(), step()
    with simulated.watch() as log:
        step()
    return counted(log)


def stock_loss(model, batch):
    return model(**batch).loss


def without_labels(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def logprobs(model, batch):
    return -ringspan.token_logprobs(model, **batch).mean()


def smoothed(model, batch):
    logits = model(**without_labels(batch)).logits[:, :-1].float()
    return cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=0.1)


def with_z_loss(model, batch):
    outputs = model(**batch, output_logits=True)
    return outputs.loss + 1e-4 * outputs.logits.float().logsumexp(-1).square().mean()


def distilled(model, batch):
    with torch.no_grad():
        teacher = (model(**without_labels(batch)).logits.float() / 2).log_softmax(-1)
    student = model(**without_labels(batch)).logits.float().log_softmax(-1)
    return kl_div(student, teacher, log_target=True, reduction="batchmean")


BATCHES = {
    "one sequence": lambda: plain_batch(1, 64),
    "packed": lambda: packed_batch([30, 5, 29]),
    "padded": lambda: padded_batch([40, 7, 23], "right"),
    "shared prefixes": lambda: shared_batch(GROUP),
}
LOSSES = {"smoothing": smoothed, "z-loss": with_z_loss, "distillation": distilled}


def on_the_ring(model, batch, loss=stock_loss, data_parallel="fsdp", **options):
    model = ringspan.parallelize(model.bfloat16(), ringspan.init_mesh(cp=2), data_parallel, **options)
    batch = on_device(batch)
    return of_a_later_step(lambda: loss(model, batch).backward())


def of_text(batch, loss=stock_loss, **options):
    return on_the_ring(tiny_model(attention="sdpa"), BATCHES[batch](), loss, **options)


def of_pipeline(batch):
    pipeline = ringspan.pipeline(tiny_model(attention="sdpa").bfloat16(), ringspan.init_mesh(cp=2, pp=2), 2)
    batch = on_device(batch)
    return of_a_later_step(lambda: pipeline.step(batch))


def of_images(kind):
    """On the ring, and in the plain model."""
    model = media_model(kind)
    batch = media_batch(model, images=(1, 2, 3))
    plain, on_gpu = copy.deepcopy(model).to("cuda", torch.bfloat16), on_device(batch)
    return on_the_ring(model, batch), of_a_later_step(lambda: stock_loss(plain, on_gpu).backward())
