"""NCCL behind our transport, and its settings."""

import torch
import torch.distributed as dist
from inphase import _testing as testing
from inphase.distributed.gpus import Seat, nccl_settings


def test_each_collective_runs_on_the_device_s_backend_at_one_rank(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        values = torch.randn(6, 8, device=device).bfloat16()
        results = testing.run_collectives(dist.group.WORLD.group_name, values)
        assert [torch.equal(result, values) for result in results] == [True] * 5
    finally:
        dist.destroy_process_group()


def settings_of(*seats):
    return [nccl_settings([Seat(*seat) for seat in seats], rank) for rank in range(len(seats))]


def test_ranks_with_gpus_of_their_own_keep_all_of_nccls_transports():
    for settings in settings_of(("a", "gpu-0"), ("a", "gpu-1"), ("b", "gpu-2")):
        assert settings == {"NCCL_RUNTIME_CONNECT": "0"}


def test_only_ranks_that_share_a_gpu_pose_as_hosts():
    first, second, third = settings_of(("a", "gpu-0"), ("a", "gpu-0"), ("a", "gpu-1"))
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert "NCCL_HOSTID" not in third
    assert [each["NCCL_SOCKET_IFNAME"] for each in (first, second, third)] == ["lo"] * 3


def test_sharing_on_several_hosts_does_not_use_the_loopback():
    for settings in settings_of(("a", "gpu-0"), ("a", "gpu-0"), ("b", "gpu-1")):
        assert "NCCL_SOCKET_IFNAME" not in settings
