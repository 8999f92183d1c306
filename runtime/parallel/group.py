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
from runtime.parallel import torchrun
from runtime.parallel.layout import Place


def _interface(address: str) -> str:
    owners = (name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))
    return next(owners, "")


def _open_store(meeting: str, num_ranks: int) -> dist.Store:
    """Also tells the libraries where to listen: left alone, they take whatever the host's name resolves to."""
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
    def __init__(self, place: Place, device: torch.device, meeting: str, *, deterministic: bool) -> None:
        size, num_ranks = place.tp_size, place.tp_size * place.pp_size
        store = _open_store(meeting, num_ranks)
        if (other := store.compare_set("device", "", device.type).decode()) != device.type:
            raise ConfigError(f"it runs on {device.type}, and another rank on {other}; give all the same --device")
        library = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(library, store=store, rank=place.rank, world_size=num_ranks, timeout=torchrun.PATIENCE)
        self._stage = dist.new_subgroups(size, timeout=torchrun.PATIENCE)[0] if 1 < size < num_ranks else None
        self._place = place
        self._device = device
        self._in_order = deterministic or device.type == "cpu"
        self._sending: dist.Work | None = None

    def least(self, values: Sequence[int]) -> list[int]:
        """Of each value, over all ranks."""
        tensor = torch.tensor(values, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor.tolist()

    def barrier(self) -> None:
        self.least([0])

    def gather(self, part: Tensor) -> list[Tensor]:
        """From the ranks of this stage."""
        if self._place.tp_size == 1:
            return [part]
        parts = [torch.empty_like(part) for _ in range(self._place.tp_size)]
        dist.all_gather(parts, part, self._stage)
        return parts

    def sum(self, part: Tensor) -> Tensor:
        """Over the ranks of this stage. It may overwrite `part`."""
        if self._in_order or self._place.tp_size == 1:
            total, *others = self.gather(part)
            for other in others:
                total += other
            return total
        dist.all_reduce(part, group=self._stage)
        return part

    def pass_on(self, states: Tensor) -> None:
        """To this rank's counterpart in the next stage, which may be busy for one more step."""
        if self._sending:
            self._sending.wait()
        self._sending = dist.isend(states, self._place.rank + self._place.tp_size)

    def take_over(self, states: Tensor) -> Tensor:
        dist.recv(states, self._place.rank - self._place.tp_size)
        return states
