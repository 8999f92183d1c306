"""Orders the encoding of the images that a request's hit does not cover. The caller does it, beside the steps."""

from typing import NamedTuple

from runtime.scheduling.request import PromptImage


class EncodeOrder(NamedTuple):
    """Its outcome is the image's features, float32 [num_features, hidden size], or a `RadixserveError`."""

    id: int
    image: PromptImage
