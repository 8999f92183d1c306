"""Records the launches of Triton kernels, to time each alone, and to compile them ahead in other processes.

On torch's `meta` device, tensors have shapes but no memory. So the code that runs on a card also tells, with no card,
which kernels it would compile there.
"""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from bench.gpu.shapes import SHARED_KIB
from radix_kernels.gpu.launcher import Launcher
from radix_kernels.gpu.tiles import Chip


class Pointer(NamedTuple):
    """All that the compiler learns of a tensor."""

    dtype: torch.dtype
    is_aligned: bool  # to 16 bytes


class Variant(NamedTuple):
    """A kernel with one set of types and constants: what Triton compiles once. It can be sent to another process."""

    module: str
    name: str
    arguments: tuple[tuple[str, Any], ...]  # by name, with a stand-in for each tensor and for each run-time number

    def describe(self) -> str:
        types = {str(value.dtype).removeprefix("torch.") for _, value in self.arguments if isinstance(value, Pointer)}
        constants = [f"{name}={value}" for name, value in self.arguments if name.isupper() and value]
        return f"{self.name} on {', '.join(sorted(types))} with {' '.join(constants)}"

    def compile(self) -> Any:
        kernel = getattr(import_module(self.module), self.name)
        arguments = {name: _as_argument(value) for name, value in self.arguments}
        return kernel.warmup(grid=(1,), **arguments)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def tensor_bytes(self) -> int:
        return sum(value.nbytes for value in self.arguments.values() if isinstance(value, Tensor))

    def repeat(self) -> None:
        self.kernel[self.grid](**self.arguments)

    def variant(self) -> Variant:
        unspecialized = getattr(self.kernel, "do_not_specialize", ())  # the interpreter's kernels do not tell
        constant = {name for name in self.arguments if name.isupper() or name not in self.kernel.arg_names}
        arguments = tuple(
            (name, value if name in constant else _stand_in(value, is_specialized=name not in unspecialized))
            for name, value in self.arguments.items()
        )
        return Variant(self.kernel.fn.__module__, self.name, arguments)


def _stand_in(value: Any, *, is_specialized: bool) -> Any:
    """Triton compiles anew for an address or an integer that is a multiple of 16, and for the integer 1."""
    if isinstance(value, Tensor):
        return Pointer(value.dtype, value.storage_offset() * value.itemsize % 16 == 0)
    if isinstance(value, float):
        return 0.5
    if not isinstance(value, int) or (is_specialized and value == 1):
        return value
    return 16 if is_specialized and value % 16 == 0 else 17


def _as_argument(value: Any) -> Any:
    if not isinstance(value, Pointer):
        return value
    return torch.empty(2, dtype=value.dtype)[0 if value.is_aligned else 1 :]


class Recorder(Launcher):
    """On the `meta` device it only records."""

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        super().__init__(device, dtype)
        self.chip = chip or self.chip
        self.launches: list[Launch] | None = None  # while it records

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        self.launches = []
        try:
            yield self.launches
        finally:
            self.launches = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
        if self.launches is not None:
            by_name = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords | self.options
            self.launches.append(Launch(kernel, grid, by_name))
        if self.device.type != "meta":
            super().launch(kernel, grid, *arguments, **keywords)


class _AbsentDriver:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def target_absent_card(capability: int) -> Chip:
    """From now on, this process compiles for such a card, with as many multiprocessors as an H100."""
    triton.runtime.driver.set_active(_AbsentDriver(capability))
    return Chip(capability, 132, SHARED_KIB[capability] * 1024)


def resources(compiled: Any) -> dict[str, int]:
    """The shared memory of one program, and the registers and spilled bytes of one thread."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = re.search(r"REG:(\d+) STACK:(\d+)", usage)
    assert found, usage
    return {"shared": compiled.metadata.shared, "registers": int(found[1]), "spilled": int(found[2])}
