"""One call of a route, whether it came over HTTP or from `Engine`.

A handler takes a `Call`, and returns either a value for JSON or a `Stream`. A stream yields its events in lists, and
each list is one write. The first list comes once the request is accepted, so a refusal is never part of a stream.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar

from runtime.front.job import Job
from runtime.front.service import Service
from runtime.prompt.images import images_in
from runtime.protocols.bodies import COUNTED_BYTES_PER_TOKEN, MIN_COUNTED_BYTES, check_count, decode
from runtime.protocols.caller import Origin
from runtime.protocols.images import bytes_without_images

Json: TypeAlias = dict[str, Any]
Stream: TypeAlias = AsyncGenerator[list[Json], None]

_LARGE_BODY_BYTES = 2**14  # smaller ones are read on the event loop, where a burst of them holds up all streams

T = TypeVar("T")


class Call(Origin, frozen=True, kw_only=True):
    service: Service
    method: str = "POST"
    body: bytes = b""
    query: Mapping[str, str] = {}  # includes the parameters of the path
    takes_raw_json: bool = False  # the reply will be encoded, so parts of it may be JSON already

    @property
    def model_name(self) -> str:
        return self.service.model_name

    @property
    def context_length(self) -> int:
        return self.service.info.limits.context_length

    @property
    def max_counted_bytes(self) -> int:
        """If a prompt need not fit the context, a limit on its size must bound the tokenizer's time and memory."""
        return max(MIN_COUNTED_BYTES, COUNTED_BYTES_PER_TOKEN * self.context_length)

    def counted_bytes(self, job: Job | None = None) -> int:
        """A large body may be mostly images, which cost the tokenizer nothing."""
        if job is None or len(self.body) <= self.max_counted_bytes:
            return len(self.body)
        return bytes_without_images(job.prompt, images_in(job.conversation) if job.conversation else ())

    def check_size_for_counting(self, job: Job | None = None) -> None:
        check_count("the body", self.counted_bytes(job), self.max_counted_bytes, "bytes for counting")

    async def read(self, kind: type[T]) -> T:
        return await self.compute(decode, self.body, kind)

    async def compute(self, function: Callable[..., T], *args: Any, passes: int = 1) -> T:
        """Do work that goes over the body `passes` times. Much of it runs in a thread, so that other streams go on."""
        if passes * len(self.body) < _LARGE_BODY_BYTES:
            return function(*args)
        return await self.service.in_worker(self.caller.tenant, function, *args)


Handler: TypeAlias = Callable[[Call], Coroutine[Any, Any, Any]]
