"""A checkpoint of a run under FSDP2, loaded into a model that began with other weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.models import ModelSetup
from ringspan.cli.check.reference import forward_and_backward, judge, make_batch, small_llama, whole
from ringspan.cli.check.results import Check, Result, verdict
from ringspan.training import Checkpoints


class Run:
    def __init__(self, job: CheckJob, seed: int) -> None:
        self.model = ModelSetup().on_the_ring(small_llama(job, seed), job)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.checkpoints = Checkpoints(job.folder / "checkpoints", self.model, self.optimizer)

    def weights(self) -> dict[str, Tensor]:
        return {name: whole(weight) for name, weight in self.model.named_parameters()}

    def state(self) -> dict[str, Tensor]:
        """The weights, and all that the optimizer keeps for them."""
        state = self.weights()
        for name, weight in self.model.named_parameters():
            moments: dict[str, Any] = self.optimizer.state[weight]
            state |= {f"{key} of {name}": whole(moments[key]) for key in sorted(moments)}
        return state


def check_resume(name: str, job: CheckJob) -> Iterator[Result]:
    first = Run(job, seed=0)
    forward_and_backward(first.model, make_batch(job, packed=False))
    first.optimizer.step()
    saved, weights = first.state(), first.weights()
    first.checkpoints.save(1, background=True)
    first.optimizer.step()  # it must not reach the files
    first.checkpoints.wait()

    resumed = Run(job, seed=1)
    resumed.checkpoints.load(1)
    yield _same_state(f"{name}, weights and optimizer", resumed.state(), saved)

    untouched, batch = small_llama(job), make_batch(job, packed=True)
    untouched.load_state_dict(weights)
    outcome = forward_and_backward(resumed.model, batch)
    resumed.optimizer.step()  # it raises if the moments came back on the wrong device
    yield judge(f"{name}, the next step", outcome, untouched, batch, autocast=False)


def _same_state(name: str, loaded: dict[str, Tensor], saved: dict[str, Tensor]) -> Result:
    wrong = [key for key in saved if key not in loaded or not torch.equal(loaded[key].cpu(), saved[key].cpu())]
    text = f"{len(saved) - len(wrong)} of {len(saved)} tensors came back bit for bit"
    return Result(name, verdict(not wrong), f"{text}, but not {wrong[0]}" if wrong else text)


CHECKS = [Check("resume", check_resume)]
