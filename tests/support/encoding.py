"""Gives the encoder an image without a front or a scheduler."""

from radix.tokens import pack
from runtime.scheduling.request import PromptImage


def prompt_image(sight, data, name="the image"):
    """Only what the encoder reads is right: the file, the name and the number of features."""
    measured = sight.measure(data, name)
    inputs = pack([0, *[sight.feature_id] * measured.num_features, 0])
    return PromptImage(
        start=0, inputs=inputs, feature_id=sight.feature_id, digest=measured.digest, name=name, data=data
    )
