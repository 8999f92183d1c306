"""Images for the fake runner, and an encoder that answers when it is told to.

A feature is a number that follows from the image's digest. The fake model takes it in place of a token. If attention
runs both ways, it adds the last feature of the image that it was given, so an image that is cut in two shows.
"""

from typing import NamedTuple
from zlib import crc32

import numpy as np

from radix import pack
from radix.image_keys import image_keys, is_image_key
from radix.invariants import require
from radix.tokens import unpack
from runtime.errors import EngineError, InvalidRequestError
from runtime.scheduling.image_encoding import MAX_ORDERED
from runtime.scheduling.request import PromptImage

FRAME = 100
FEATURE = 101
HIDDEN_SIZE = 2

FEATURES_FIT = "a step's features cover exactly its feature positions"
IMAGES_ARE_WHOLE = "no entry ends inside an image that must be computed whole"


class FakePicture(NamedTuple):
    digest: bytes
    keys: list
    inputs: list

    @property
    def num_bytes(self):
        return self.inputs.count(FEATURE) * HIDDEN_SIZE * 4


_PICTURES = {}  # by their keys


def picture(name, length=8, *, starts_like=None, num_equal=1):
    """One whose name starts with "damaged" cannot be encoded. A long one has frame tokens inside it, too."""
    digest = f"{name} of {length}".encode()
    keys = unpack(image_keys(digest, length)).tolist()
    if starts_like:
        keys[:num_equal] = starts_like.keys[:num_equal]
    inputs = [FEATURE if position % 7 and position < length - 1 else FRAME for position in range(length)]
    return _PICTURES.setdefault(tuple(keys), FakePicture(digest, keys, inputs))


def images_in(prompt, owner=None):
    """The images that the keys of a prompt stand for. With an `owner` to name them by, they have files."""
    images = []
    start = 0
    while start < len(prompt):
        if not is_image_key(prompt[start]):
            start += 1
            continue
        ends = range(start + 1, len(prompt) + 1)
        found = next(filter(None, (_PICTURES.get(tuple(prompt[start:end])) for end in ends)))
        file = {} if owner is None else {"name": f"<block {len(images)} of {owner}>", "data": b"a file"}
        images.append(
            PromptImage(start=start, inputs=pack(found.inputs), feature_id=FEATURE, digest=found.digest, **file)
        )
        start += len(found.keys)
    return tuple(images)


def features_of(image):
    count = unpack(image.inputs).tolist().count(FEATURE)
    return [1000 + crc32(image.digest + bytes([index])) % 100_000 for index in range(count)]


def feature_places(image):
    return [image.start + index for index, token in enumerate(unpack(image.inputs)) if token == FEATURE]


def token_ids(tokens, images):
    ids = list(tokens)
    for image in images:
        ids[image.start : image.end] = unpack(image.inputs).tolist()
    return ids


def true_inputs(tokens, images, *, is_bidirectional):
    """What the model must take at each position, worked out with no scheduler."""
    inputs = token_ids(tokens, images)
    for image in images:
        features = features_of(image)
        for place, feature in zip(feature_places(image), features, strict=True):
            inputs[place] = feature + is_bidirectional * features[-1]
    return inputs


def step_inputs(step, bindings, wrong, *, is_bidirectional):
    """What the model takes for each token of a step, from the step alone. Broken invariants are added to `wrong`."""
    inputs = step.tokens.tolist()
    given = {}
    for each in step.features:
        rows = np.frombuffer(each.values, np.float32).reshape(len(each.tokens), HIDDEN_SIZE)
        given.update(zip(each.tokens.tolist(), rows[:, 0].astype(int).tolist(), strict=True))
    wanted = []
    offset = 0
    for row, start, length in zip(step.rows.tolist(), step.starts.tolist(), step.lengths.tolist(), strict=True):
        for image in bindings[row].images:
            if image.data:
                wrong.append("a runner gets no file")
            if is_bidirectional and image.start < start + length < image.end:
                wrong.append(IMAGES_ARE_WHOLE)
            for position in range(max(image.start, start), min(image.end, start + length)):
                inputs[offset + position - start] = FRAME
            places = [offset + place - start for place in feature_places(image) if start <= place < start + length]
            for place in places:
                inputs[place] = given.get(place, 0) + is_bidirectional * given.get(places[-1], 0)
            wanted += places
        offset += length
    if wanted != [token for each in step.features for token in each.tokens.tolist()]:
        wrong.append(FEATURES_FIT)
    if any(map(is_image_key, inputs)):
        wrong.append("no key is drafted")
    return inputs


class FakeEncoder:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.unanswered = []  # it takes them in order
        self.history = []  # the image of every order so far

    def take_orders(self):
        orders = self.scheduler.images.take_orders()
        self.unanswered += orders
        self.history += [order.image for order in orders]
        require(len(self.unanswered) <= MAX_ORDERED, "the queue for the encoder stays in the scheduler")
        require(all(order.image.data for order in orders), "an order has its file")
        return orders

    def answer(self, *, fail=False):
        id, image = self.unanswered.pop(0)
        if fail:
            outcome = EngineError("the encoder has stopped")
        elif image.digest.startswith(b"damaged"):
            outcome = InvalidRequestError(f"{image.name} is damaged")
        else:
            outcome = np.repeat(np.array(features_of(image), np.float32), HIDDEN_SIZE).tobytes()
        self.scheduler.encoded(id, outcome)
