"""The settings for NCCL, and that the user's own stay. Nothing here connects to anything."""

import os
import socket
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch.distributed as dist

from ringspan.comm import nccl

CHANNELS = "NCCL_NCHANNELS_PER_NET_PEER"


@pytest.fixture(autouse=True)
def configure(monkeypatch, tmp_path):
    """`configure(place, NAME=value)` sets a variable in the environment, the user's file or the system's."""
    monkeypatch.setattr(nccl, "_SYSTEM_FILE", tmp_path / "system")

    def write(place, **variables):
        if place == "environment":
            os.environ.update(variables)
        else:
            (tmp_path / place).write_text("".join(f"# A note\n{name}={value}\n" for name, value in variables.items()))

    with patch.dict(os.environ, {"NCCL_CONF_FILE": str(tmp_path / "user")}, clear=True):
        yield write


@pytest.fixture
def ring_config(monkeypatch):
    def options(is_high_priority_stream):
        assert is_high_priority_stream
        return SimpleNamespace(config=SimpleNamespace())

    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(dist, "ProcessGroupNCCL", SimpleNamespace(Options=options), raising=False)
    return lambda: vars(nccl.ring_group_options().config)


def test_the_rings_transfers_fit_into_the_margin(ring_config):
    assert ring_config() == {"max_ctas": nccl.SMS_FOR_TRANSFERS, "cga_cluster_size": 1}


@pytest.mark.parametrize("place", ["environment", "user", "system"])
def test_the_users_settings_stay(ring_config, configure, place, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    configure(place, NCCL_MIN_CTAS="16", NCCL_CGA_CLUSTER_SIZE="2", NCCL_NCHANNELS_PER_NET_PEER="1")
    before = dict(os.environ)
    nccl.add_network_channels()
    assert ring_config() == {} and os.environ == before


@pytest.mark.parametrize(("has_started", "channels"), [(False, "4"), (True, None)])
def test_channels_are_added_only_before_any_rank_has_connected(has_started, channels, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "is_initialized", lambda: has_started)
    nccl.add_network_channels()
    assert os.environ.get(CHANNELS) == channels


@pytest.mark.parametrize(
    ("interfaces", "variables", "expected"),
    [
        ("lo docker0 eth0 eth1", {}, "eth0"),
        ("lo eth0 ibp3s0", {}, "ibp3s0"),
        ("lo docker0", {}, None),
        ("lo eth0 ib0 bond0", {"NCCL_SOCKET_IFNAME": "ens,bond"}, "bond0"),
        ("lo eth10 eth1", {"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        ("lo docker0 eth0", {"NCCL_SOCKET_IFNAME": "^lo,docker"}, "eth0"),
        ("lo eth1 eth10", {"NCCL_SOCKET_IFNAME": "^=lo,eth1"}, "eth10"),
        ("lo eth0", {"NCCL_SOCKET_IFNAME": "ens"}, None),
        ("lo eth0", {"GLOO_SOCKET_IFNAME": "mine"}, "mine"),
        ("lo eth0", {"LOCAL_WORLD_SIZE": "16"}, None),
    ],
)
def test_gloo_takes_nccls_interface_between_machines(configure, interfaces, variables, expected, monkeypatch):
    monkeypatch.setattr(nccl, "_interfaces", interfaces.split)
    configure("environment", **{"LOCAL_WORLD_SIZE": "8"} | variables)
    nccl.give_gloo_nccls_interface(world=16)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_loopback_is_among_the_real_interfaces():
    assert socket.if_indextoname(1) in nccl._interfaces()
