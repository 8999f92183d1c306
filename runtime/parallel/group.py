"""The collectives between ranks: NCCL on CUDA, gloo on the CPU. No KV passes through them.

A ring all-reduce adds each element in an order that depends on where it lies in the buffer, and so on the batch.
Where hits must have the bits of misses, the parts are gathered and added in the order of the ranks.
"""

import os
from collections.abc import Sequence

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from runtime.errors import ConfigError
from runtime.model.place import Place
from runtime.parallel import torchrun


def _interface(address: str) -> str:
    owners = (name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))
    return next(owners, "")


def _open_store(meeting: str, num_ranks: int) -> dist.Store:
    """Where the ranks meet. This also tells gloo and NCCL where to listen, or they would go by the host's name."""
    if not torchrun.is_adopted():
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _interface("127.0.0.1")
        store = dist.FileStore(meeting, num_ranks)
        store.set_timeout(torchrun.PATIENCE)
        return store
    if interface := _interface(torchrun.own_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    return dist.PrefixStore(meeting, torchrun.open_store())


class Group:
    """Implements `Ranks`, through which the layers combine their results."""

    def __init__(self, place: Place, device: torch.device, meeting: str, *, deterministic: bool) -> None:
        num_ranks = place.tp_size * place.pp_size
        store = _open_store(meeting, num_ranks)
        if (other := store.compare_set("device", "", device.type).decode()) != device.type:
            raise ConfigError(f"it runs on {device.type}, and another rank on {other}; give all the same --device")
        library = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(library, store=store, rank=place.rank, world_size=num_ranks, timeout=torchrun.PATIENCE)
        self._stage = None  # which stands for all ranks
        if place.tp_size > 1 and place.pp_size > 1:
            self._stage, _ = dist.new_subgroups(place.tp_size, timeout=torchrun.PATIENCE)
        self.place = place
        self._device = device
        self._in_order = deterministic or device.type == "cpu"
        self._sending: dist.Work | None = None

    def least(self, values: Sequence[int]) -> list[int]:
        """The minimum of each value over all ranks."""
        tensor = torch.tensor(values, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor.tolist()

    def barrier(self) -> None:
        self.least([0])

    def sum(self, part: Tensor) -> Tensor:
        if not self._in_order:
            dist.all_reduce(part, group=self._stage)
            return part
        total, *others = self._gather(part)
        for other in others:
            total += other
        return total

    def join(self, part: Tensor) -> Tensor:
        return torch.cat(self._gather(part), 1)

    def pass_on(self, states: Tensor) -> None:
        """Does not wait for the receiver, which may still be busy with the step before."""
        if self._sending:
            self._sending.wait()
        self._sending = dist.isend(states, self.place.rank + self.place.tp_size)

    def take_over(self, states: Tensor) -> Tensor:
        dist.recv(states, self.place.rank - self.place.tp_size)
        return states

    def _gather(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.place.tp_size)]
        dist.all_gather(parts, part, self._stage)
        return parts
