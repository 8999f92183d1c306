"""Turns an exception into a status, headers, and an error body in the route's protocol."""

import logging
import traceback
from typing import NamedTuple

from starlette.exceptions import HTTPException

from runtime.errors import EngineError, InvalidRequestError, NonFiniteError, NotFoundError, OverloadedError
from runtime.protocols.call import Json
from runtime.protocols.conventions import Conventions, Failure

log = logging.getLogger("radixserve")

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


class ErrorResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: Json


def error_response(error: Exception, conventions: Conventions, request_id: str) -> ErrorResponse:
    message = str(error)
    headers = {}
    match error:
        case HTTPException():
            status = error.status_code
            message = error.detail
            headers = dict(error.headers or {})
        case NotFoundError():
            status = 404
        case InvalidRequestError():
            status = 400
        case OverloadedError():
            status = conventions.overloaded_status
            headers = _RETRY
        case NonFiniteError():
            status = 500
            headers = {"x-should-retry": "false"}  # both official SDKs heed this
        case EngineError():
            status = 503
            headers = _RETRY
        case _:
            # Only the frames are logged, because the error's own words might quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s failed with %s:\n%s", request_id, type(error).__name__, frames)
            status = 500
            message = f"internal error; the server's log has its place, under {request_id}"
    failure = Failure(
        type=_ERROR_TYPES.get(status, "invalid_request_error"),
        message=message,
        code=error.code if isinstance(error, InvalidRequestError) else None,
        request_id=request_id,
    )
    return ErrorResponse(status, headers, conventions.error_body(failure))
