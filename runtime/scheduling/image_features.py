"""Holds the features of images for the requests that need them, and keeps the last few for later ones.

- Only requests of one tenant and namespace share features. The time saved would tell a tenant what another has sent.
- Features that nobody holds are kept only if a request that stores has held them, and no flush has come since.
"""

from collections import Counter, OrderedDict
from typing import NamedTuple

from radix.invariants import require
from runtime.scheduling.request import PromptImage
from runtime.scheduling.state import Ticket

MAX_KEPT_BYTES = 256 << 20


class PictureKey(NamedTuple):
    tenant: str
    namespace: str
    digest: bytes


class Picture:
    """An image file, wherever it lies in whichever prompts."""

    __slots__ = ("features", "holders", "is_ordered", "is_stored", "key")

    def __init__(self, key: PictureKey) -> None:
        self.key = key
        self.features = b""  # until it is encoded
        self.holders: dict[Ticket, PromptImage] = {}  # each with its own image, which has its own name
        self.is_ordered = False  # the encoder has it now
        self.is_stored = False  # a request that stores has held it


class FeatureStore:
    def __init__(self, max_kept_bytes: int = MAX_KEPT_BYTES) -> None:
        self.max_kept_bytes = max_kept_bytes
        self.kept_bytes = 0
        self.held_bytes: Counter[str] = Counter()  # by tenant
        self._pictures: dict[PictureKey, Picture] = {}  # held, ordered or kept, but for those from before a flush
        self._kept: OrderedDict[PictureKey, Picture] = OrderedDict()  # the least recently used first
        self._held: dict[Ticket, dict[bytes, Picture]] = {}  # by digest; none is empty

    @property
    def holders(self) -> list[Ticket]:
        return list(self._held)

    def held_by(self, ticket: Ticket) -> list[Picture]:
        return list(self._held.get(ticket, {}).values())

    def at_hand(self, tenant: str, namespace: str, digest: bytes) -> bytes:
        """An image's features, or nothing."""
        picture = self._pictures.get(PictureKey(tenant, namespace, digest))
        return picture.features if picture else b""

    def hold(self, ticket: Ticket, image: PromptImage) -> Picture:
        """Its features may be there already, or come later. They stay until `release`."""
        held = self._held.setdefault(ticket, {})
        if image.digest in held:
            return held[image.digest]
        key = PictureKey(ticket.request.tenant, ticket.request.namespace, image.digest)
        picture = self._pictures.setdefault(key, Picture(key))
        if self._kept.pop(key, None):
            self.kept_bytes -= len(picture.features)
        if not picture.holders:
            self._count_held(picture, 1)
        picture.holders[ticket] = image
        picture.is_stored |= ticket.stores
        held[image.digest] = picture
        return picture

    def release(self, ticket: Ticket, picture: Picture) -> None:
        del self._held[ticket][picture.key.digest]
        if not self._held[ticket]:
            del self._held[ticket]
        del picture.holders[ticket]
        if not picture.holders:
            self._count_held(picture, -1)
            self._keep_or_drop(picture)

    def fill(self, picture: Picture, features: bytes) -> None:
        """The encoder has answered, with nothing if it has failed."""
        picture.is_ordered = False
        picture.features = features
        if picture.holders:
            self._count_held(picture, 1)
        else:
            self._keep_or_drop(picture)

    def flush(self) -> None:
        """Requests go on with what they hold, but nobody else gets that."""
        self._pictures.clear()
        self._kept.clear()
        self.kept_bytes = 0

    def check(self) -> None:
        held = {picture for pictures in self._held.values() for picture in pictures.values()}
        has_reason = (each in held or each.is_ordered or key in self._kept for key, each in self._pictures.items())
        kept_bytes = sum(len(picture.features) for picture in self._kept.values())
        require(all(has_reason), "an image is held, being encoded, or kept")
        require(self.held_bytes.total() == sum(len(each.features) for each in held), "held features are counted")
        require(self.kept_bytes == kept_bytes <= self.max_kept_bytes, "kept features stay within their bound")

    def _count_held(self, picture: Picture, sign: int) -> None:
        tenant = picture.key.tenant
        self.held_bytes[tenant] += sign * len(picture.features)
        if not self.held_bytes[tenant]:
            del self.held_bytes[tenant]

    def _keep_or_drop(self, picture: Picture) -> None:
        is_flushed = self._pictures.get(picture.key) is not picture
        if is_flushed or picture.is_ordered:
            return
        if not picture.is_stored or not 0 < len(picture.features) <= self.max_kept_bytes:
            del self._pictures[picture.key]
            return
        self._kept[picture.key] = picture
        self.kept_bytes += len(picture.features)
        while self.kept_bytes > self.max_kept_bytes:
            key, oldest = self._kept.popitem(last=False)
            del self._pictures[key]
            self.kept_bytes -= len(oldest.features)
