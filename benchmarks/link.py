"""A private loopback link, whose bytes can be counted and whose rate can be limited. Linux only."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OUTER = "RINGSPAN_BENCH_OUTER_NETWORK"
_NAMESPACE = "/proc/self/ns/net"


def enter() -> None:
    """Restart this program in a network namespace of its own, where the system allows that."""
    if is_private():
        _run("ip link set lo up")
    elif command := unshare_command():
        os.environ[_OUTER] = os.readlink(_NAMESPACE)
        os.execvp(command[0], [*command, sys.executable, *sys.orig_argv[1:]])


def unshare_command() -> list[str] | None:
    if not all(map(shutil.which, ["unshare", "ip", "tc"])):
        return None
    command = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    trial = subprocess.run([*command, *_limit_command(1e6).split()], capture_output=True)
    return command if trial.returncode == 0 else None


def is_private() -> bool:
    return _OUTER in os.environ and os.environ[_OUTER] != os.readlink(_NAMESPACE)


def bytes_sent() -> int:
    """By all ranks together, with TCP's headers."""
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[8])


@contextmanager
def limited(bytes_per_second: float) -> Iterator[None]:
    """All ranks, and both directions, share the rate."""
    _run("ip link set lo mtu 1500")
    _run(_limit_command(bytes_per_second))
    try:
        yield
    finally:
        _run("tc qdisc del dev lo root")
        _run("ip link set lo mtu 65536")


def _limit_command(bytes_per_second: float) -> str:
    return f"tc qdisc add dev lo root tbf rate {round(8 * bytes_per_second)}bit burst 64kb limit 64mb"


def _run(command: str) -> None:
    if not is_private():
        raise RuntimeError("This would change the machine's own loopback link.")
    subprocess.run(command.split(), check=True)
