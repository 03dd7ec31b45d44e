"""`ringspan.verify`: the user's own model object, batch and loss, on a ring that is played in this process."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringspan.comm.in_process import play_ring
from ringspan.errors import UnsupportedError
from ringspan.modules.blocks import Blocks, find_blocks
from ringspan.options import Options, Outputs
from ringspan_patches.model.head.logprobs import allow_without_a_ring
from ringspan_patches.model.locate import has_decoder, transformers_model
from ringspan_patches.model.on_ring import any_ring_of
from ringspan_patches.verify.compare import MOST_RANKS, TOLERANCE, Loss, Outcome, compare, loss_or_outputs
from ringspan_patches.verify.shrink import without_randomness


def verify(
    model: nn.Module,
    batch: Any,
    loss: Loss | None = None,
    cp: int = 2,
    outputs: Outputs = "auto",
    blocks: "Blocks | None" = None,
) -> Outcome:
    """Run one training step with and without context parallelism, and compare the loss and every gradient.

    It needs no launcher, prints the comparison, and leaves the model as it is. It works on cp + 1 copies of the
    model in fp32, with dropout off, so give it a short batch.

    Args:
        model: Any module as you hold it, before `parallelize`: loaded, subclassed, hooked or adapted.
        batch: The arguments of the model's forward, by name, or in a tuple. With `loss`, it is whatever that takes.
        loss: A function `loss(model, batch)` that runs the model that it is given and returns a scalar.
            By default it is `model(**batch).loss`. For a module that is no transformers decoder and returns no
            `loss`, it is a fixed random mix of the outputs.
        cp: The number of ranks in the ring.
        outputs: The option of that name. Pass "sharded" if your run will.
        blocks: As in `parallelize`.

    Returns:
        The comparison. It is true, and so is its `exact`, if all is within a relative error of 1e-5. `errors` has
        each (error, name), worst first. If ringspan refuses the model or the batch, `refusal` says why.

    Raises:
        ValueError: The model is already on a ring, gives no loss, or `loss` uses the original in place of its copy.
    """
    if type(cp) is not int or not 1 <= cp <= MOST_RANKS:
        raise ValueError(f"cp must be a whole number from 1 to {MOST_RANKS}, not {cp!r}.")
    if any(map(any_ring_of, model.modules())):
        raise ValueError("This model is already on a ring. Call ringspan.verify before `parallelize` or `prepare`.")
    if not any(weight.requires_grad and not weight.is_meta for weight in model.parameters()):
        raise ValueError("The model has no trainable weight with values, so there is no gradient to compare.")

    with _untouched(model), torch.random.fork_rng():
        plain, *sharded = (_comparable_copy(model) for _ in range(1 + cp))
        if has_decoder(model, blocks):
            allow_without_a_ring(transformers_model(plain))
        else:
            loss = loss or loss_or_outputs
        chosen = None if blocks is None else set(find_blocks(model, blocks))
        names = chosen and [name for name, module in model.named_modules() if module in chosen]  # for the copies
        batches, options = {"batch": batch}, Options(outputs=outputs)
        try:
            # The ranks' threads each set this for the process, and may restore each other's value.
            with torch.compiler.set_stance("force_eager"):
                outcomes = play_ring(
                    cp,
                    lambda ring: compare(
                        plain, sharded[ring.rank], batches, ring, TOLERANCE, loss, False, options, names
                    ),
                )
            (outcome,) = outcomes[0]
        except UnsupportedError as refusal:
            outcome = Outcome("model", str(refusal))
    print(outcome)
    return outcome


def _comparable_copy(model: nn.Module) -> nn.Module:
    # A module may have kept a result of its last forward, which `deepcopy` refuses.
    kept = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor) and x.grad_fn)
    twin = copy.deepcopy(model, {id(x): x.detach().clone() for x in kept})
    for module in twin.modules():
        without_randomness(module)
        if isinstance(module, PreTrainedModel) and "flash" in str(module.config._attn_implementation):
            module.set_attn_implementation("eager")  # flash attention has no fp32
    if not any(weight.dtype == torch.float64 for weight in twin.parameters()):
        twin.float()
    return twin if twin.training else twin.train()


@contextmanager
def _untouched(model: nn.Module) -> Iterator[None]:
    """A function that names the model itself still does so in a copy. Stop its gradient before it is stored."""

    def refuse(_: Tensor) -> NoReturn:
        raise ValueError(
            "The loss reached the original model, but verify compares copies of it. In `loss`, and in any hook, "
            "use the model or module that is passed in, and not one from outside."
        )

    with ExitStack() as stack:
        for weight in model.parameters():
            if weight.requires_grad:
                stack.enter_context(weight.register_hook(refuse))
        yield
