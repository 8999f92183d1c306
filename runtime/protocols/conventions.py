"""What a protocol prescribes for its streams and its errors. The server applies these to the connection."""

from collections.abc import Callable

from msgspec import Struct

from runtime.protocols.call import Json


class Failure(Struct, frozen=True, kw_only=True):
    """An error, with the fields that a protocol may report."""

    type: str  # such as invalid_request_error
    message: str
    code: str | None
    request_id: str


class Conventions(Struct, frozen=True, kw_only=True):
    error_body: Callable[[Failure], Json]
    overloaded_status: int  # what its clients take to mean "retry later"
    names_events: bool = False  # each event of a stream is sent under the name of its `type`
    ping: Json | None = None  # the event to send while a stream is silent
    last_data: bytes | None = None  # sent after a stream's last event
