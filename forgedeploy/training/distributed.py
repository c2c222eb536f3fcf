"""Device selection, and the process group of a run that torchrun started."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from forgedeploy.errors import UsageError
from forgedeploy.utils.concurrency import get_cpu_count

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_LOADER_WORKERS = 16
_COLLECTIVE_TIMEOUT = timedelta(hours=24)
"""The other ranks wait in a collective while rank 0 validates, which can exceed NCCL's default of 10 minutes."""


@dataclass(frozen=True)
class DistributedContext:
    """The device and rank of this process, with collective operations that also work in a single process."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    """The number of processes on this machine."""

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0 in every process."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects)
        return objects[0]

    def wait_for_all_ranks(self) -> None:
        """Block until every process has called this method."""
        if self.world_size > 1:
            dist.barrier()

    def get_loader_worker_count(self) -> int:
        """Return the number of data loader workers for this process, which is 0 when training on the CPU."""
        if self.device.type == "cpu":
            return 0
        # Reserve one core per process for launching GPU kernels.
        return min(_MAX_LOADER_WORKERS, max(1, get_cpu_count() // self.local_world_size - 1))

    def synchronize_batch_norm(self, network: nn.Module) -> None:
        """Make the BatchNorm layers of `network` use the statistics of the global batch. PyTorch needs GPUs for it."""
        if self.world_size > 1 and self.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(network)

    def all_reduce_sum(self, value: torch.Tensor) -> float:
        """Return the sum of the scalar tensor `value` over all processes."""
        if self.world_size > 1:
            dist.all_reduce(value)
        return value.item()


def _disable_malloc_trimming() -> None:
    """Stop glibc from returning large freed tensors to the kernel: the page faults on reuse take a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


@contextmanager
def init_distributed(device: str | None) -> Iterator[DistributedContext]:
    """Yield the context for `device` (by default CUDA if available), in a process group if WORLD_SIZE exceeds 1."""
    device_name = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device_name == "cuda":  # Under torchrun, each process uses the GPU of its local rank.
        device_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if device_name not in ("cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        raise UsageError(f"PyTorch sees no device {device_name!r}. Use --device cpu, or see `forgedeploy doctor`.")
    if device_name == "cpu":
        _disable_malloc_trimming()
    else:
        torch.cuda.set_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(torch.device(device_name))
        return
    dist.init_process_group("gloo" if device_name == "cpu" else "nccl", timeout=_COLLECTIVE_TIMEOUT)
    try:
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
        yield DistributedContext(torch.device(device_name), dist.get_rank(), dist.get_world_size(), local_world_size)
    finally:
        dist.destroy_process_group()
