"""The memory that weights take once they are loaded, worked out from how they are stored. It needs no torch."""

from collections.abc import Collection

from radix_kernels.layouts import WIDENED, Layout
from runtime.model.decoder import Decoder
from runtime.model.place import Place
from runtime.model.weights import ITEM_BYTES, Storage, Weights


def common_storage(storages: Collection[Storage]) -> Storage:
    """The smallest that holds the values of all these exactly, for matrices that a kernel needs alike."""
    first, *others = storages
    if all(other == first for other in others):
        return first
    if all(isinstance(storage, Layout) and storage.coding != "fp8" for storage in storages):
        return WIDENED
    return "float32"


def count_bytes(decoder: Decoder, place: Place, weights: Weights, plain_dtype: str | None, *, widens: bool) -> int:
    """`plain_dtype` is that of all plain tensors, or None if each keeps its own. `widens` makes every tensor plain."""
    bits = 0.0
    for use in decoder.uses(place, weights):
        storage = common_storage({weights.storage(weight) for weight in use.weights})
        if isinstance(storage, Layout) and use.is_packed and not widens:
            bits_per_weight = storage.bits_per_weight
        else:
            own_dtype = storage if isinstance(storage, str) else "float32"
            bits_per_weight = 8 * ITEM_BYTES[plain_dtype or own_dtype]
        bits += bits_per_weight * sum(weight.num_values for weight in use.weights)
    return round(bits / 8)


def is_quantized(decoder: Decoder, weights: Weights) -> bool:
    uses = decoder.uses(weights=weights) if weights.mixes_types else []
    return any(isinstance(weights.storage(weight), Layout) for use in uses for weight in use.weights)
