"""Passing a Python object where only a tensor may go: into a custom op, or among an autograd node's saved tensors.

A *ticket* is a scalar tensor with the number under which the object is held.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_held: dict[int, Any] = {}  # by ticket number
_numbers = itertools.count()


def ticket_for(value: object) -> Tensor:
    """`value` is kept for as long as the ticket is."""
    number = next(_numbers)
    ticket = torch.tensor(number, device="cpu")
    _held[number] = value
    weakref.finalize(ticket.untyped_storage(), _held.pop, number)
    return ticket


def redeem(ticket: Tensor) -> Any:
    return _held[int(ticket)]
