"""Fits the chunks of a step to images that must be computed whole, because attention runs both ways inside them.

A chunk that would end inside an image ends before it instead. If that leaves it nothing, its run is *stuck*. One stuck
run in a step gets its whole image, whatever its share and the pace were. The oldest prompt comes first, and always has
room for that, so none starves.
"""

from runtime.scheduling.batching import Chunks
from runtime.scheduling.image_spans import image_around
from runtime.scheduling.state import RunningRequest


def least_chunk(run: RunningRequest) -> int:
    """The rest of the image that it has reached, or else one token."""
    position = len(run.sequence)
    image = image_around(run.ticket.request.images, position + 1)
    return image.end - position if image else 1


def cut_before_image(run: RunningRequest, length: int) -> int:
    """The longest chunk of at most `length` tokens that ends inside no image. It is 0 for a run that is stuck."""
    position = len(run.sequence)
    image = image_around(run.ticket.request.images, position + length)
    return max(image.start - position, 0) if image else length


def fit_to_images(chunks: Chunks, most_tokens: int) -> Chunks:
    """`chunks` starts with that of the oldest prompt. The step has room for `most_tokens` in all of them."""
    fitted = []
    has_grown = False
    for run, wanted in chunks:
        length = cut_before_image(run, min(wanted, most_tokens))
        if not length and not has_grown and least_chunk(run) <= most_tokens:
            length = least_chunk(run)
            has_grown = True
        if length:
            fitted.append((run, length))
            most_tokens -= length
    return fitted
