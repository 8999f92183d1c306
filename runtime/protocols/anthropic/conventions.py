"""How the Messages API streams, and how it words an error."""

from runtime.protocols.call import Json
from runtime.protocols.conventions import Conventions, Failure

NO_THREADS = "thread: this server stores no conversations; leave it out, and send all the messages"


def _error_body(failure: Failure) -> Json:
    error: Json = {"type": failure.type, "message": failure.message}
    if failure.message == NO_THREADS:
        error["details"] = {"error_code": "thread_unsupported_request"}  # the SDK's tool runner then does as told
    return {"type": "error", "error": error, "request_id": failure.request_id}


ANTHROPIC = Conventions(error_body=_error_body, overloaded_status=529, names_events=True, ping={"type": "ping"})
