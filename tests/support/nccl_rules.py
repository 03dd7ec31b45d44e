"""gloo forgives what NCCL does not. Record a gloo run, and replay it under NCCL's rules."""

from collections import defaultdict

import torch.distributed as dist


class Recorder:
    """Logs this process's batches and collectives as (group name, its ranks, operation)."""

    def __init__(self):
        self.log = []
        self._post = dist.batch_isend_irecv
        dist.batch_isend_irecv = self._batch
        for name, position in ("all_gather", 2), ("all_reduce", 2), ("broadcast", 2), ("all_gather_object", 2):
            setattr(dist, name, self._collective(name, getattr(dist, name), position))

    def _note(self, group, operation):
        group = group or dist.group.WORLD
        self.log.append((group.group_name, tuple(dist.get_process_group_ranks(group)), operation))

    def _collective(self, name, function, group_position):
        def recorded(*args, **kwargs):
            self._note(args[group_position] if len(args) > group_position else kwargs.get("group"), name)
            return function(*args, **kwargs)

        return recorded

    def _batch(self, ops):
        assert all(op.tag == 0 for op in ops), "NCCL ignores tags"
        self._note(ops[0].group, [(op.op is dist.isend, op.peer, op.tensor.numel(), op.tensor.dtype) for op in ops])
        return [_OneWork(self._post(ops), [op.tensor for op in ops])]


class _OneWork:
    """NCCL returns one work object for a whole batch."""

    def __init__(self, works, buffers):
        self._works, self._buffers = works, [(x, x._version) for x in buffers if not x.is_inference()]

    def wait(self, *args):
        assert self._works is not None, "a batch was awaited twice"
        assert all(buffer._version == version for buffer, version in self._buffers), "a buffer changed in flight"
        for work in self._works:
            work.wait(*args)
        self._works = self._buffers = None


def replay(logs):
    """Raise unless each group's operations, run strictly in order on every rank, all finish."""
    groups = defaultdict(lambda: defaultdict(list))
    for rank, log in enumerate(logs):
        for name, members, operation in log:
            groups[name, members][rank].append(operation)
    for (_, members), queues in groups.items():
        assert all(queues[rank] for rank in members), "a rank skipped the first operation of its group"
        while _advance(members, queues):
            pass
        stuck = {rank: queue[0] for rank, queue in queues.items() if queue}
        assert not stuck, f"NCCL would hang in {stuck}"


def _advance(members, queues):
    heads = {rank: queues[rank][0] for rank in members if queues[rank]}
    first = heads.get(members[0])
    if isinstance(first, str) and all(heads.get(rank) == first for rank in members):
        for rank in members:
            queues[rank].pop(0)
        return True
    batches = {rank: head for rank, head in heads.items() if isinstance(head, list)}
    for rank, batch in batches.items():
        for send in (op for op in batch if op[0]):
            peer = send[1]
            receive = next((op for op in batches.get(peer, ()) if op[:2] == (False, rank)), None)
            if receive:
                assert send[2:] == receive[2:], f"rank {rank} sends {send[2:]}, rank {peer} expects {receive[2:]}"
                for owner, op in (rank, send), (peer, receive):
                    batches[owner].remove(op)
                    if not batches[owner]:
                        queues[owner].pop(0)
                return True
    return False
