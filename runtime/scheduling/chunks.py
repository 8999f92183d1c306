"""Chunked prefill: how many tokens of each prompt a step takes.

Where attention runs both ways inside an image, the image must be computed whole. A chunk that would end inside one
ends before it instead. If that leaves it nothing, its run is *stuck*. One stuck run in a step gets its whole image,
whatever its share and the pace were. The oldest prompt comes first, and always has room for that, so none starves.
"""

import math
from typing import TypeAlias

from runtime.scheduling.image_spans import image_around
from runtime.scheduling.state import RunningRequest

Chunks: TypeAlias = list[tuple[RunningRequest, int]]  # runs, each with how many tokens of its prompt a step takes


def share_budget(runs: list[RunningRequest], budget: int) -> Chunks:
    """Split a step's prefill tokens: half to the oldest run, so that it cannot starve, and the rest shortest first."""
    if not runs or budget <= 0:
        return []
    oldest = runs[0]
    chunks = {oldest: min(oldest.num_unplanned, math.ceil(budget / 2))}
    budget -= chunks[oldest]
    for run in sorted(runs, key=lambda run: run.num_unplanned):
        given = chunks.get(run, 0)
        more = min(run.num_unplanned - given, budget)
        if more:
            chunks[run] = given + more
            budget -= more
    return list(chunks.items())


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
