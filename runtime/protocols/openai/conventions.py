"""How OpenAI's API streams, and how it words an error. SGLang's routes do the same."""

from runtime.protocols.call import Json
from runtime.protocols.conventions import Conventions, Failure


def _error_body(failure: Failure) -> Json:
    return {"error": {"message": failure.message, "type": failure.type, "param": None, "code": failure.code}}


# There is no ping, because SGLang's load client parses every line of a stream as a chunk.
OPENAI = Conventions(error_body=_error_body, overloaded_status=429, last_data=b"[DONE]")
