"""gloo under NCCL's name. native/collectives.h hands it the host's view of each tensor."""

from types import SimpleNamespace

import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

UNSET = -(2**31)  # NCCL_CONFIG_UNDEF_INT


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace(blocking=UNSET, cga_cluster_size=UNSET, min_ctas=UNSET, max_ctas=UNSET)
            self._timeout = dist.constants.default_pg_timeout

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install():
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_timeout
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer for CUDA is not in the CPU build
