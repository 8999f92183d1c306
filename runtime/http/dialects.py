"""How each protocol frames a stream and words an error."""

import logging
import traceback
from collections.abc import Callable

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from runtime.errors import EngineError, InvalidRequestError, OverloadedError, PromptTooLongError
from runtime.protocols.call import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
    529: "overloaded_error",
}
_RETRY = {"retry-after": "1"}

_encode = msgspec.json.Encoder().encode


class Failure(Struct, frozen=True):
    status: int
    message: str
    headers: dict[str, str] = {}
    code: str | None = None

    @property
    def type(self) -> str:
        return _ERROR_TYPES.get(self.status, "invalid_request_error")


class Dialect(Struct, frozen=True, kw_only=True):
    frame: Callable[[Json], bytes]
    error_body: Callable[[Failure, str], Json]
    overloaded_status: int
    ping: bytes = b""  # sent during silence
    end: bytes = b""

    def failure(self, error: Exception, request_id: str) -> Failure:
        match error:
            case HTTPException():
                return Failure(error.status_code, error.detail, dict(error.headers or {}))
            case PromptTooLongError():
                return Failure(400, str(error), code="context_length_exceeded")
            case InvalidRequestError():
                return Failure(400, str(error))
            case OverloadedError():
                return Failure(self.overloaded_status, str(error), _RETRY)
            case EngineError():
                return Failure(503, str(error), _RETRY)
        # Only the frames are logged: the error's own words might quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("radixserve").error("%s failed with %s:\n%s", request_id, type(error).__name__, frames)
        return Failure(500, f"internal error; the server's log has its place, under {request_id}")


def _named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event))


def _data_event(event: Json) -> bytes:
    return b"data: %b\n\n" % _encode(event)


def _anthropic_error(failure: Failure, request_id: str) -> Json:
    return {"type": "error", "error": {"type": failure.type, "message": failure.message}, "request_id": request_id}


def _openai_error(failure: Failure, request_id: str) -> Json:
    return {"error": {"message": failure.message, "type": failure.type, "param": None, "code": failure.code}}


ANTHROPIC = Dialect(
    frame=_named_event, error_body=_anthropic_error, overloaded_status=529, ping=_named_event({"type": "ping"})
)
# SGLang's routes speak this one too. It has no ping, since its load client parses every line as JSON.
OPENAI = Dialect(frame=_data_event, error_body=_openai_error, overloaded_status=429, end=b"data: [DONE]\n\n")
