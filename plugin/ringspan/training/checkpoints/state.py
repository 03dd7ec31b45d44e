"""A run's state under names that do not depend on the mesh."""

import hashlib
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ringspan.comm.failures import gather_objects, rank_and_world
from ringspan.comm.mesh import MESH_SHAPE, REPLICA
from ringspan.comm.timeouts import prompt_group
from ringspan.nn.weights import ModelPart
from ringspan.training.divergence import find_non_finite

Stored = dict[str, TensorStorageMetadata]


class TrainingState:
    """This rank's weights as "model/NAME", and their optimizer state as "optimizer/NAME/KEY"."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        state = (model.model if isinstance(model, ModelPart) else model).state_dict(keep_vars=True)
        self._names: dict[Tensor, str] = {}
        for name, tensor in state.items():
            self._names.setdefault(tensor, name)  # a tied weight goes by its first name only
        self._optimizer = optimizer
        groups = optimizer.param_groups if optimizer else []
        self._optimized = [weight for group in groups for weight in group["params"]]
        if any(weight not in self._names for weight in self._optimized):
            raise ValueError("The optimizer has weights that are not the model's. Make it after `parallelize`.")
        self.weights = {f"model/{name}": tensor.detach() for tensor, name in self._names.items()}

    def moments(self) -> dict[str, Tensor]:
        found = {}
        for weight, state in self._optimizer.state.items() if self._optimizer else ():
            for key, value in state.items():
                if not isinstance(value, Tensor) or (isinstance(value, DTensor) and value.shape != weight.shape):
                    raise ValueError(f"The optimizer's {key!r} is neither shaped like its weight nor a plain tensor.")
                found[f"optimizer/{self._names[weight]}/{key}"] = value
        return found

    def require_finite(self) -> None:
        """Weights must be finite. Buffers and moments may hold an infinity, as a mask does, but no NaN."""
        weights = {f"model/{name}" for tensor, name in self._names.items() if isinstance(tensor, nn.Parameter)}
        tensors = self.weights | self.moments()
        if names := find_non_finite(tensors, may_be_infinite=tensors.keys() - weights):
            raise ValueError(f"{names[0]} is not finite: the run has diverged. Resume with a lower learning rate.")

    def hyperparameters(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [{key: group[key] for key in group if key not in ("params", "param_names")} for group in groups]

    def empty_moments(self, stored: Stored) -> dict[str, Tensor]:
        """Allocate tensors to load the optimizer's state into. An optimizer has none until its first step."""
        weights, room = {f"optimizer/{self._names[weight]}": weight for weight in self._optimized}, {}
        for name, entry in stored.items():
            if (weight := weights.get(name.rpartition("/")[0])) is not None:
                like = weight if entry.size == weight.shape else torch.empty(entry.size, device="cpu")
                room[name] = torch.zeros_like(like, dtype=entry.properties.dtype)
        return room

    def restore_optimizer(self, moments: dict[str, Tensor], hyperparameters: list[dict[str, Any]]) -> None:
        if self._optimizer is None:
            return
        places = {f"optimizer/{self._names[weight]}": place for place, weight in enumerate(self._optimized)}
        state: dict[int, dict[str, Tensor]] = {}
        for name, value in moments.items():
            owner, _, key = name.rpartition("/")
            state.setdefault(places[owner], {})[key] = value
        groups = zip(self._optimizer.state_dict()["param_groups"], hyperparameters, strict=True)
        self._optimizer.load_state_dict({"state": state, "param_groups": [own | saved for own, saved in groups]})


def random_states(model: nn.Module) -> list[dict[str, Any]]:
    """Gather the random generators' states from all ranks."""
    place = {"replica": _replica(model), "mesh": getattr(model, MESH_SHAPE, None)}
    state = place | {"python": random.getstate(), "cpu": torch.get_rng_state()}
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return gather_objects(state | on_gpu, prompt_group())


def restore_random_state(model: nn.Module, states: list[dict[str, Any]]) -> None:
    """Restore each rank's generators. On another mesh, a replica's ranks share one, to draw the same batches."""
    saved, replica = [state["replica"] for state in states], _replica(model)
    shape = getattr(model, MESH_SHAPE, None)  # which version 0.1.0 did not store
    same_mesh = gather_objects(replica) == saved and states[0].get("mesh", shape) == shape
    state = states[rank_and_world()[0] if same_mesh else saved.index(replica % len(set(saved)))]
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
    if replica not in saved:
        _branch_off(replica, state, [states[saved.index(each)] for each in set(saved)])


def _branch_off(replica: int, parent: dict[str, Any], replicas: list[dict[str, Any]]) -> None:
    """Seed a new replica from the state of an old one, whose dropout it would otherwise repeat.

    A generator that several replicas all had alike stays so: the program may shuffle its data by it.
    """
    seeders = {"python": random.seed, "cpu": torch.default_generator.manual_seed, "cuda": torch.cuda.manual_seed}
    for kind, seed in seeders.items():
        distinct = {_as_bytes(each[kind]) for each in replicas if kind in each}
        if kind in parent and (len(replicas) == 1 or len(distinct) > 1):
            digest = hashlib.sha256(_as_bytes(parent[kind]) + str(replica).encode()).digest()
            seed(int.from_bytes(digest[:8], "little"))  # type: ignore[operator]


def _as_bytes(state: Any) -> bytes:
    return bytes(state.tolist()) if isinstance(state, Tensor) else repr(state).encode()


def _replica(model: nn.Module) -> int:
    return getattr(model, REPLICA, rank_and_world()[0])
