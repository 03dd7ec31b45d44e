"""The device of this test run, which `pytest --device` chooses and the ranks inherit."""

import os

from tests import simulated

NAMES = "cpu", "simulated", "cuda"
_VARIABLE = "RINGSPAN_TEST_DEVICE"


def chosen():
    return os.environ.get(_VARIABLE, "cpu")


def choose(name):
    """Before torch is imported."""
    os.environ[_VARIABLE] = name
    if name == "simulated":
        simulated.start()
    if name == "cuda":
        os.environ.setdefault("USE_HUB_KERNELS", "0")  # the tests download nothing
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or fp32 convolutions would have ten bits


def current():
    import torch

    return torch.device("cpu") if chosen() == "cpu" else torch.device("cuda", torch.cuda.current_device())


def take_a_seat(rank):
    """Give this rank its device, and return the backend for it. Where ranks outnumber the cards, they share them."""
    import torch

    if chosen() == "cpu":
        return "gloo"
    if chosen() == "cuda":
        # NCCL refuses two ranks on one card of one host. So each plays a host, and they talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return "nccl"
