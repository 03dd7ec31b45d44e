"""Settings for a job on NCCL. Whatever the user has set, in the environment or in an nccl.conf, stays as it is."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

# A transfer is a kernel, with a block of threads (a CTA) on one SM for each channel. FlashAttention 3 holds every SM
# that it takes until its whole call is done, so it leaves this many free. 8 of an H100's 132 cost it at most 6%.
SMS_FOR_TRANSFERS = 8
_CHANNELS_PER_NET_PEER = 4
_LIMITS_ON_CTAS = "NCCL_MIN_CTAS", "NCCL_MAX_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"
_SYSTEM_FILE = Path("/etc/nccl.conf")
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def ring_group_options(timeout: timedelta | None = None) -> Any:
    """NCCL options with which a ring's transfers overlap attention, or None without NCCL."""
    if "nccl" not in dist.get_backend_config():
        return None
    # Attention fills the GPU, so only a stream of high priority gets the SMs that fall free.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    if timeout:  # torch warns if the two differ
        options._timeout = timeout
    settings = _users_settings()
    if settings.keys().isdisjoint(_LIMITS_ON_CTAS):
        options.config.max_ctas = SMS_FOR_TRANSFERS
    if "NCCL_CGA_CLUSTER_SIZE" not in settings:
        options.config.cga_cluster_size = 1  # a cluster of CTAs needs free SMs that are neighbours
    return options


def add_network_channels() -> None:
    """Give each remote peer more NCCL channels. The default of about two suits an all-to-all, not a ring.

    NCCL reads this once, and all ranks need the same value. So it is only for a job that has not connected yet.
    """
    if (
        dist.is_nccl_available()
        and not dist.is_initialized()
        and "NCCL_NCHANNELS_PER_NET_PEER" not in _users_settings()
    ):
        os.environ["NCCL_NCHANNELS_PER_NET_PEER"] = str(_CHANNELS_PER_NET_PEER)


def give_gloo_nccls_interface(world: int) -> None:
    """Point gloo at NCCL's network interface. By itself it takes the host name's address, often loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ or world <= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return
    named = _users_settings().get("NCCL_SOCKET_IFNAME")
    interfaces = _interfaces()
    for pattern in [named] if named else ["ib", "^docker,lo,virbr"]:  # NCCL's own order
        if found := [name for name in interfaces if _matches(name, pattern)]:
            os.environ["GLOO_SOCKET_IFNAME"] = found[0]
            return


def _matches(interface: str, pattern: str) -> bool:
    """A pattern lists prefixes, or whole names after "=". After "^", it matches all others."""
    listed = pattern.removeprefix("^")
    names = listed.removeprefix("=").split(",")
    is_listed = interface in names if listed.startswith("=") else interface.startswith(tuple(filter(None, names)))
    return is_listed != pattern.startswith("^")


def _interfaces() -> list[str]:
    """The network interfaces that have an IPv4 address and are not down."""
    import fcntl  # Windows lacks it, and NCCL too

    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if "down" not in Path("/sys/class/net", name, "operstate").read_text():
                    found.append(name)
    return found


def _users_settings() -> dict[str, str]:
    """NCCL's settings: the environment overrides the user's file, which overrides the system's."""
    settings: dict[str, str] = {}
    for file in _SYSTEM_FILE, Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with suppress(OSError):
            lines = (line.partition("=") for line in file.read_text(errors="replace").splitlines())
            settings |= {name: value for name, is_set, value in lines if is_set}
    return settings | dict(os.environ)
