"""torch's pipeline stage, made to tell its own work from its waits for other stages."""

from typing import Any

from torch.distributed import P2POp
from torch.distributed.pipelining import PipelineStage

from ringspan.comm.stalls import count_messages
from ringspan.comm.timeline import working


class TimedStage(PipelineStage):
    """Run its schedule inside `waiting`. A schedule posts each message as soon as it has asked for it."""

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with working("stage forward"):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with working("stage backward"):
            return super().backward_one_chunk(*args, **kwargs)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return _counted(super().get_fwd_recv_ops(fwd_chunk_id))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return _counted(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return _counted(super().get_bwd_recv_ops(bwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return _counted(super().get_bwd_send_ops(bwd_chunk_id))


def _counted(messages: list[P2POp]) -> list[P2POp]:
    count_messages(messages)
    return messages
