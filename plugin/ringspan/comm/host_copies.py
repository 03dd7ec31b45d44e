"""Reading values from the device without leaving it idle more than once.

The host plans a step from the values of its masks, positions and labels. Each read from a GPU waits for all work that
is queued there, so they are read together, before the first layer, and the host keeps the copies for the whole step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import Variable

Key = TypeVar("Key")
_UPLOADED_FROM = "_ringspan_on_host"


def read_back(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, with one device sync for all."""
    copies = [x.detach().to("cpu", non_blocking=True) if x.is_cuda else x for x in tensors]
    for device in {x.device for x in tensors if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`. IDs and masks get there without a wait, and `HostCopies` need not read them back."""
    has_vectors = x.is_floating_point() and (x.ndim > 2 or x.requires_grad)  # too large to copy twice
    if not (x.is_cpu and device.type == "cuda") or has_vectors:
        return x.to(device)
    with torch.inference_mode(False):  # so that it has a version
        staged = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(
            x
        )  # the caller may refill `x`
        uploaded = staged.to(device, non_blocking=True)
    vars(uploaded)[_UPLOADED_FROM] = _Copy(staged, uploaded._version)
    return uploaded


def upload_all(arguments: Mapping[Key, Any], device: torch.device) -> dict[Key, Any]:
    return {key: upload(x, device) if isinstance(x, Tensor) else x for key, x in arguments.items()}


class _Copy(NamedTuple):
    values: Tensor
    version: int  # of the tensor on the device, which an edit in place raises


class HostCopies:
    """A cache of one step's host copies of GPU tensors. Any other tensor is its own copy."""

    def __init__(self, expected: Iterable[Tensor] = ()) -> None:
        self._copies: dict[Tensor, _Copy] = {}
        self._expected = dict.fromkeys(expected)

    def expects(self, x: Tensor) -> bool:
        return x in self._expected

    @torch.compiler.disable
    def of(self, *tensors: Tensor) -> list[Tensor]:
        """Host copies of the tensors. If that takes a device sync, it also reads all expected tensors."""
        known = {x: copy for x in tensors if (copy := self._known(x)) is not None}
        if any(x not in known for x in tensors):
            missing = [x for x in dict.fromkeys([*tensors, *self._expected]) if self._known(x) is None]
            known |= zip(missing, read_back(missing), strict=True)
            # An inference tensor has no version, so an edit of it would go unseen.
            self._copies |= {x: _Copy(known[x], x._version) for x in missing if not x.is_inference()}
        return [known[x] for x in tensors]

    def _known(self, x: Tensor) -> Tensor | None:
        if not x.is_cuda:
            return x
        copy = self._copies.get(x) or vars(x).get(_UPLOADED_FROM)
        return copy.values if copy and copy.version == x._version else None


def late_check(value: Tensor, check: Callable[[Tensor], None]) -> Callable[..., None]:
    """Check a GPU value on the host without stalling the GPU. Returns a hook.

    The value travels to the host in the background. Call the hook during a backward, and `check` runs when that ends:
    long after the value has arrived, and before an optimizer can use the gradients. Off a GPU, it runs right now.
    """
    if not value.is_cuda:
        check(value)
        return lambda *_: None
    on_host = value.detach().to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(value.device).record_event()

    def run() -> None:
        arrived.synchronize()
        check(on_host)

    return lambda *_: Variable._execution_engine.queue_callback(run)
