"""Who is in which ring, and the process groups of the meshes."""

import pytest
import torch.distributed as dist

from ringspan.comm.mesh import init_mesh, weight_mesh
from ringspan.comm.topology import Topology


def test_rings_peers_and_replicas():
    topology = Topology.of_world(8, cp=2, tp=2)
    assert topology.shape == (1, 2, 2, 2)
    assert topology.rings() == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert topology.peers() == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert list(map(topology.replica_of, range(8))) == [0, 0, 0, 0, 1, 1, 1, 1]
    assert list(map(Topology.of_world(8, cp=2, pp=2).replica_of, range(8))) == [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("world", "sizes", "message"),
    [
        (4, {"cp": 3}, "size, 3, does not divide the world size, 4. Start a multiple of 3 processes"),
        (1, {"cp": 2}, "Use a launcher"),
        (2, {"cp": 2, "tp": 2}, "^cp x tp = 2 x 2 does not divide"),
        (4, {"cp": 2, "pp": 3}, "^pp x cp x tp = 3 x 2 x 1 = 6 does not divide"),
    ],
)
def test_sizes_that_do_not_fit_are_named(world, sizes, message):
    with pytest.raises(ValueError, match=message):
        Topology.of_world(world, **sizes)


def check_own_groups():
    for sizes, replicas in ({}, 1), ({}, 2), ({"cp": 2}, 1), ({"tp": 2}, 1), ({"pp": 2}, 1):
        mesh = init_mesh(**sizes)
        groups = [*mesh.get_all_groups(), *weight_mesh(mesh, replicas).get_all_groups(), dist.group.WORLD]
        assert len({group.group_name for group in groups if group.size() == 2}) == 3, (sizes, replicas)


def test_no_axis_uses_the_default_group(fresh_ranks):
    fresh_ranks(2, check_own_groups)
