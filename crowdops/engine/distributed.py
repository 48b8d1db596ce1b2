"""This process's place in a run that `torchrun` started, or in a run of one."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from crowdops.engine.devices import choose_device


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and shows progress."""
        return self.rank == 0

    def maximum(self, *values: float) -> list[float]:
        """Each value's maximum over the processes. It travels between the hosts and so waits for no GPU."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()


@contextmanager
def join_world(device_name: str | None) -> Iterator[World]:
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    # Optimisers import this. Imported later, its default arguments would keep the group alive for good.
    importlib.import_module("torch._dynamo")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, dist.get_rank(), dist.get_world_size())
    finally:
        # DDP lies in a reference cycle and holds the group. Unless the group really ends here, one of its threads
        # may still be freeing a tensor when Python exits, which aborts the process, and torchrun then kills the rest.
        gc.collect()
        dist.destroy_process_group()
