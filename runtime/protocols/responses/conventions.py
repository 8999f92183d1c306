"""How the Responses API streams, and how it words an error."""

from runtime.errors import InvalidRequestError
from runtime.protocols.call import Json
from runtime.protocols.conventions import Conventions, Failure
from runtime.protocols.openai.conventions import OPENAI


class PreviousResponseError(InvalidRequestError):
    """On this code, clients send the whole conversation again."""

    code = "previous_response_not_found"


def _error_body(failure: Failure) -> Json:
    body = OPENAI.error_body(failure)
    if failure.code == PreviousResponseError.code:
        body["error"]["param"] = "previous_response_id"
    return body


# Codex retries a 503, but gives up its turn on a 429. There is no ping, because each event needs its number.
RESPONSES = Conventions(error_body=_error_body, overloaded_status=503, names_events=True)
