"""Where weights come from. `opening` chooses a source: `safetensors`, `gguf` or `dummy`, perhaps through `quantizer`.

Each quantized safetensors format is one file, which `methods` lists. Its `describe` turns the checkpoint's config into
a `scheme.Scheme`, and its reader takes one matrix's tensors through `parts`. `awq.py` is the plainest example.

Tensors are handed out one at a time and not kept, so loading needs memory for the packed model and one tensor more.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeAlias

from radix_kernels.layouts import Layout
from runtime.model.layers.base import Weight

if TYPE_CHECKING:
    from radix_kernels.quantized import HostMatrix

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
QUANTIZER_VERSION = 1  # names the codes that --quantization gives, for stored KV

Storage: TypeAlias = Layout | str  # the layout of a quantized matrix, or the type of a plain tensor


class Weights(Protocol):
    dtype: str  # stands for the model: that of the embedding, unless that is quantized
    mixes_types: bool  # on purpose, as quantized checkpoints do. The CPU then keeps each plain tensor in its own type

    def has(self, name: str) -> bool | None: ...

    def storage(self, weight: Weight) -> Storage:
        """What `get` would return, found without reading it."""

    def get(self, weight: Weight) -> HostMatrix:
        """All rows of `weight.columns`, of the tensor or of `weight.expert`, in the stored type. It may be a view.

        A `Quantized` has read next to nothing yet. It is [out, in] even if the weight is `transposed`, and has all
        outputs. It has all inputs too, or else just the wanted ones.
        """


def keeps_types(weights: Weights, dtype: str, device_type: str) -> bool:
    """Whether plain tensors stay as they are stored. If not, they are rounded to `dtype`, the model's type."""
    return weights.mixes_types and dtype == weights.dtype and device_type == "cpu"
