"""Bringing the responses to one prompt into one forward, where the ring computes that prompt once.

verl deals rows out by their lengths, first to the data-parallel ranks and then to micro-batches, which scatters each
group. Here the ranks trade rows inside one mini-batch, so each optimizer step keeps its samples.
"""

import hashlib
import pickle
from collections import defaultdict
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.utils.losses import ppo_loss, value_loss

from ringspan_patches.integrations.verl.plan import Rows, by_count, by_tokens

# Each is a sum over rows, divided by a count of the whole mini-batch. Others take statistics of a micro-batch.
_SUMS_OVER_ROWS = {"vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "dro", "cispo"}

_setting = tensordict_utils.get_non_tensor_data


def ignores_micro_batches(loss: Any, data: Any) -> bool:
    """Whether the loss is known to be the same however the mini-batch is cut."""
    if loss is None:
        return True
    if not (isinstance(loss, partial) and loss.func in (ppo_loss, value_loss) and "config" in loss.keywords):
        return False
    config = loss.keywords["config"]
    if config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None:
        return False  # it divides by the micro-batch's longest response
    is_a_sum = loss.func is value_loss or config.policy_loss.get("loss_mode", "vanilla") in _SUMS_OVER_ROWS
    return is_a_sum and _setting(data, "global_batch_size", None) is not None


def regroup(data: Any, ranks: Any, is_pooled: bool) -> "Regrouped | None":
    """On all data-parallel `ranks`. None means that verl's own micro-batches should run, or its own error be raised."""
    if "prompts" not in data.keys() or _setting(data, "force_group_size", 1) != 1:  # noqa: SIM118
        return None
    prompts = [hashlib.sha256(row.numpy().tobytes()).digest() for row in data["prompts"].cpu().unbind()]
    mine = prompts, data["input_ids"].offsets().diff().tolist(), _columns(data)
    everyone: list[Any] = [mine] * ranks.size()
    if ranks.size() > 1:
        dist.all_gather_object(everyone, mine, ranks)
    lengths, by_prompt = [length for each in everyone for length in each[1]], defaultdict(list)
    for row, prompt in enumerate(prompt for each in everyone for prompt in each[0]):
        by_prompt[prompt].append(row)
    if len(by_prompt) == len(lengths) or any((len(each[0]), each[2]) != (len(data), mine[2]) for each in everyone):
        return None
    groups = sorted(by_prompt.values(), key=lambda rows: -sum(lengths[row] for row in rows))
    if _setting(data, "use_dynamic_bsz", True):
        plan = by_tokens(groups, lengths, data["max_token_len_per_gpu"] * data["sp_size"], ranks.size(), is_pooled)
    else:
        size = data["micro_batch_size_per_gpu"]
        plan = None if len(data) % size else by_count(groups, size)
    return Regrouped(data, plan, ranks) if plan else None


class Regrouped:
    """This rank's micro-batches under a plan, whose rows are numbered through all ranks."""

    def __init__(self, data: Any, plan: list[Rows], ranks: Any) -> None:
        self._ranks, self._count, self._plan = ranks, len(data), plan[ranks.rank() :: ranks.size()]
        self._own = range(ranks.rank() * len(data), (ranks.rank() + 1) * len(data))
        runs_on = {row: place % ranks.size() for place, rows in enumerate(plan) for row in rows}
        columns = _columns(data)
        values = {name: _rows_of(data.get(name)) for name in columns}
        outgoing = {row: {name: values[name][i] for name in columns} for i, row in enumerate(self._own)}
        arrived = self._send(outgoing, runs_on)
        settings = {name: data.get(name) for name in data.keys() if name not in columns}  # noqa: SIM118
        self.micro_batches = []
        for rows in self._plan:
            joined = {name: _join([arrived[row][name] for row in rows], kind) for name, kind in columns.items()}
            self.micro_batches.append(micro_batch := tensordict_utils.get_tensordict(joined))
            for name, value in settings.items():
                tensordict_utils.assign_non_tensor_data(micro_batch, name, value.data)

    def to_owners(self, outputs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """From each micro-batch's outputs to those for the rows that this rank was given, in their order."""
        if not outputs[0]:
            return {}
        by_row: dict[int, dict[str, Any]] = defaultdict(dict)
        for rows, output in zip(self._plan, outputs, strict=True):
            for name, nested in output.items():
                for row, values in zip(rows, _rows_of(nested), strict=True):
                    by_row[row][name] = values
        arrived = self._send(by_row, {row: row // self._count for row in by_row})
        return {name: _join([arrived[row][name] for row in self._own], 1).to(get_device_id()) for name in outputs[0]}

    def _send(self, rows: dict[int, dict[str, Any]], destinations: dict[int, int]) -> dict[int, dict[str, Any]]:
        ranks, device = self._ranks, get_device_id()
        parcels: list[dict[int, Any]] = [{} for _ in range(ranks.size())]
        for row, values in rows.items():
            parcels[destinations[row]][row] = values
        arrived, parcels[ranks.rank()] = parcels[ranks.rank()], {}
        if ranks.size() == 1:
            return arrived
        pickles = [pickle.dumps(parcel) for parcel in parcels]
        sent = torch.tensor([len(each) for each in pickles], device=device)
        dist.all_to_all_single(coming := torch.empty_like(sent), sent, group=ranks)
        outgoing = torch.frombuffer(bytearray().join(pickles), dtype=torch.uint8).to(device)
        sizes = coming.tolist()
        dist.all_to_all_single(incoming := outgoing.new_empty(sum(sizes)), outgoing, sizes, sent.tolist(), ranks)
        received = incoming.cpu().numpy().data
        for size, end in zip(sizes, accumulate(sizes), strict=True):
            arrived |= pickle.loads(received[end - size : end])  # from the job's own ranks, as in all_gather_object
        return arrived


def _columns(data: Any) -> dict[str, Any]:
    """What has an entry for each row: a dense tensor's shape, a nested one's ragged axis, or None for objects."""
    return {
        name: None if not isinstance(x, Tensor) else getattr(x, "_ragged_idx", None) or tuple(x.shape[1:])
        for name, x in data.items()
        if not isinstance(x, tensordict_utils.NonTensorData)
    }


def _rows_of(column: Any) -> list[Any]:
    """Copies, because a view's pickle has all the storage behind it."""
    return [row.clone() for row in column.cpu().unbind()] if isinstance(column, Tensor) else column.tolist()


def _join(rows: list[Any], kind: Any) -> Any:
    if isinstance(kind, int):
        return tensordict_utils.nested_tensor_from_tensor_list(rows, ragged_idx=kind)
    return rows if kind is None else torch.stack(rows)
