"""Which device and which kernels run the model. A choice that cannot work is refused before anything is loaded."""

import logging
from importlib.util import find_spec

import torch

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.machine import Memory, host_memory

log = logging.getLogger("radixserve")


def choose_device(name: str) -> torch.device:
    """Check that the device works. A card also becomes the current one, because that is where Triton launches."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=name).device
        # Zeros need no kernel, but a sum does. And some devices, like `meta`, hold no values.
        torch.zeros(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        if "no kernel image" in str(error):
            raise ConfigError(_describe_missing_kernels(name)) from None
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0]
        raise ConfigError(f"--device {name} cannot be used ({cause}); try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _describe_missing_kernels(name: str) -> str:
    card = torch.cuda.get_device_properties(name)
    return (
        f"torch {torch.__version__} has no kernels for {card.name} (sm_{card.major}{card.minor}), only for "
        f"{', '.join(torch.cuda.get_arch_list())}; install a build of torch that has, or pass --device cpu"
    )


def choose_backend(name: str, device: torch.device) -> str:
    """It goes by the kind of device alone, which need not be in this machine. `cards` checks the card itself."""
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


def set_torch_threads(config: Config, backend: str, threads: int) -> None:
    """Only the torch back end computes on torch's threads. Idle ones spin, and would slow down Numba's.

    In deterministic mode it gets one too, because BLAS cuts up its sums by the number of threads.
    """
    uses_threads = backend == "torch" and not config.enable_deterministic_inference
    torch.set_num_threads(threads if uses_threads else 1)


def warn_about_deterministic_mode(config: Config, backend: str, device: torch.device) -> None:
    """Say where the flag has a price or a limit that its name does not tell."""
    if not config.enable_deterministic_inference:
        return
    if backend == "torch":
        log.warning(
            "with --enable-deterministic-inference, the torch back end computes one token at a time, on one thread "
            "whatever --threads says; prompts are as slow as output"
        )
    elif backend == "triton" and device.type == "cpu":
        log.warning(
            "Triton's interpreter runs the kernels of --enable-deterministic-inference, but its last bits still "
            "depend on the batch; leave out --attention-backend triton for results that do not"
        )


def device_memory(device: torch.device) -> Memory:
    """Devices other than CUDA cards are taken to share the host's memory, as Apple's do."""
    if device.type != "cuda":
        return host_memory()
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return Memory(total_bytes, free_bytes)
