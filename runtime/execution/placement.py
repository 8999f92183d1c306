"""Which device and which kernels run the model. A choice that cannot work is refused before anything is loaded."""

from importlib.util import find_spec

import torch

from runtime.errors import ConfigError
from runtime.execution.machine import Memory, host_memory


def choose_device(name: str) -> torch.device:
    """Check that the device works. A card also becomes the current one, because that is where Triton launches."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=name).device
        torch.zeros(1, device=device).item()  # some devices, like `meta`, hold no values
    except (RuntimeError, AssertionError, ImportError) as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0]
        raise ConfigError(f"--device {name} cannot be used ({cause}); try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_backend(name: str, device: torch.device) -> str:
    has_triton = find_spec("triton") is not None
    if name == "auto":
        if device.type == "cpu":
            return "numba"
        return "triton" if device.type == "cuda" and has_triton else "torch"
    if name == "numba" and device.type != "cpu":
        raise ConfigError(f"--attention-backend numba runs on the CPU, not on {device}; leave the flag out")
    if name == "triton" and not (has_triton and device.type in ("cuda", "cpu")):  # on the CPU, it is interpreted
        raise ConfigError("--attention-backend triton needs Triton and a CUDA device; leave the flag out")
    return name


def device_memory(device: torch.device) -> Memory:
    """Devices other than CUDA cards are taken to share the host's memory, as Apple's do."""
    if device.type != "cuda":
        return host_memory()
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return Memory(total_bytes, free_bytes)
