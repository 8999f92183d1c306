"""Cards that are not in this machine."""

from types import SimpleNamespace
from unittest import mock

import torch

# The most shared memory for one block, by compute capability, as NVIDIA's programming guide lists it.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def properties_of(capability):
    """What `torch.cuda.get_device_properties` says of such a card."""
    return SimpleNamespace(
        name="Some Card",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_KIB[capability] * 1024,
    )


def chip_of(capability):
    from radix_kernels.gpu.tiles import Chip  # not at the top, since it needs Triton

    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties_of(capability)):
        return Chip.of(torch.device("cuda"))
