"""The router's memory of `prompt_cache_key`: which replica had a tenant's last request with each key."""

from collections import OrderedDict

from radix.hashing import namespace
from runtime.scheduling.request import Request

MAX_KEYS = 65_536


class KeyIndex:
    """It keeps only hashes, so its size does not depend on the keys. The least recently used go first."""

    def __init__(self) -> None:
        self._replicas: OrderedDict[str, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._replicas)

    def find(self, request: Request) -> int | None:
        return self._replicas.get(_name(request)) if request.conversation_key else None

    def insert(self, request: Request, replica: int) -> None:
        if not request.conversation_key:
            return
        name = _name(request)
        self._replicas[name] = replica
        self._replicas.move_to_end(name)
        if len(self._replicas) > MAX_KEYS:
            self._replicas.popitem(last=False)

    def remove_replica(self, replica: int) -> None:
        self._replicas = OrderedDict((name, each) for name, each in self._replicas.items() if each != replica)


def _name(request: Request) -> str:
    return namespace(request.tenant, request.conversation_key)
