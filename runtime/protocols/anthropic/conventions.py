"""How the Messages API streams, and how it words an error."""

from runtime.protocols.call import Json
from runtime.protocols.conventions import Conventions, Failure


def _error_body(failure: Failure) -> Json:
    error = {"type": failure.type, "message": failure.message}
    return {"type": "error", "error": error, "request_id": failure.request_id}


ANTHROPIC = Conventions(error_body=_error_body, overloaded_status=529, names_events=True, ping={"type": "ping"})
