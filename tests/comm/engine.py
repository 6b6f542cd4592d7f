"""What an engine hands to the runtime: its own group, inside a coordinator."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist

from dsa_comm.bootstrap.job import allow_shared_gpus, gpu_identity, local_gpu


def engine_group(rank, backend, splits=((0, 1), (2, 3))):
    """Start torch.distributed as an engine does, and return this rank's attention group."""
    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(local_gpu())
        gpus = [None] * dist.get_world_size()
        dist.all_gather_object(gpus, gpu_identity(local_gpu()))
        allow_shared_gpus(rank, gpus)
    groups = [dist.new_group(list(ranks), backend=backend) for ranks in splits]
    return next((g for g, ranks in zip(groups, splits, strict=True) if rank in ranks), None)


def coordinator(group, pynccl_comm=None):
    return SimpleNamespace(
        ranks=dist.get_process_group_ranks(group),
        world_size=group.size(),
        rank_in_group=group.rank(),
        device_group=group,
        pynccl_comm=pynccl_comm,
    )


class PyNccl:
    """SGLang's interface over a real NCCL group: it does nothing unless it is switched on."""

    def __init__(self, group, available=True):
        self.group, self.available, self.disabled, self.calls = group, available, True, 0

    @contextlib.contextmanager
    def change_state(self, enable):
        assert self.available
        before, self.disabled = self.disabled, not enable
        yield
        self.disabled = before

    def broadcast(self, tensor, src):
        if not self.disabled:
            assert tensor.is_contiguous()
            self.calls += 1
            dist.broadcast(tensor, dist.get_global_rank(self.group, src), self.group)

    def all_reduce(self, tensor):
        if not self.disabled:
            self.calls += 1
            dist.all_reduce(tensor, group=self.group)

    def all_gather(self, output_tensor, input_tensor):
        if not self.disabled:
            self.calls += 1
            dist.all_gather_into_tensor(output_tensor, input_tensor, self.group)
