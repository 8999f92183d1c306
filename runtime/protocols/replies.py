"""The pieces of a reply that several protocols have in common."""

from collections.abc import Iterable

from msgspec import Raw, json, to_builtins

from runtime.errors import InvalidRequestError
from runtime.front.job import Admission, Finish, Job
from runtime.prompt.conversation import CallStart, Delta, Prompt, TextDelta
from runtime.prompt.replies.parts import ReplyPart
from runtime.prompt.tokenizer import Tokenizer
from runtime.protocols.call import Json
from runtime.protocols.caller import new_id
from runtime.protocols.markers import is_auto_marked
from runtime.scheduling.request import Logprob


def call_id(prefix: str, call: CallStart | ReplyPart) -> str:
    return f"{prefix}_{new_id()}{call.id_suffix}"


def text_of(deltas: Iterable[Delta]) -> str:
    return "".join([delta.text for delta in deltas if type(delta) is TextDelta])


def token_text(piece: bytes) -> str:
    """One token for people to read. A part of a character is spelt in escapes, so that no two tokens look alike."""
    return piece.decode(errors="backslashreplace")


def encoded(value: object) -> Raw:
    """One token's logprobs as JSON. Left as objects, a million would stall the collector, and then the encoder."""
    return Raw(json.encode(value))


def logprob_entry(tokenizer: Tokenizer, piece: bytes, score: Logprob, num_top: int | None = None) -> Raw:
    """OpenAI's entry for a token, of which `piece` is the part that lies in the reply's text."""
    top = [_scored(tokenizer.piece(other), logprob) for other, logprob in score.top[:num_top]]
    return encoded(_scored(piece, score.logprob) | {"top_logprobs": top})


def _scored(piece: bytes, logprob: float) -> Json:
    return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}


def refuse_if_aborted(finish: Finish | None) -> None:
    """For a protocol whose clients take each ending for a whole answer, or for one to resume. They retry no 400."""
    if finish and finish.reason == "abort":
        raise InvalidRequestError("the request was aborted through /abort_request before its reply was complete")


def cache_usage(job: Job, prompt: Prompt, admission: Admission) -> Json:
    """OpenAI's details of a prompt's tokens. A chat with markers is shown the bill, in place of the hit.

    A marker that the server set counts only if it took effect. Otherwise every short chat would seem to hit nothing.
    """
    bill = admission.usage
    is_all_plain = bill.input_tokens == bill.prompt_tokens
    if not prompt.breakpoints or (is_all_plain and job.conversation and is_auto_marked(job.conversation)):
        return {"cached_tokens": admission.cached_tokens}
    return {"cached_tokens": bill.cache_read_input_tokens, "cache_write_tokens": bill.cache_creation_input_tokens}


def engine_usage(job: Job, admission: Admission) -> Json:
    """`usage.engine`: the token-granular hit, why the bill shows no more of it, and what was computed again."""
    usage = {
        "cached_tokens": admission.cached_tokens,
        "miss": to_builtins(admission.miss),
        "loss": to_builtins(admission.loss),
    }
    if admission.loaded_tokens:
        usage["loaded_tokens"] = admission.loaded_tokens
    return usage | notice_of(job)


def notice_of(job: Job) -> Json:
    """The field that says what was left out of a request, if anything was."""
    return {"notice": "; ".join(job.notices)} if job.notices else {}


def hits_by_source(*admissions: Admission) -> dict[str, int] | None:
    """SGLang's `cached_tokens_details`: where the hits came from, or None if there were none."""
    total = sum(each.cached_tokens for each in admissions)
    if not total:
        return None
    host = sum(each.loaded_tokens.get("host", 0) for each in admissions)
    storage = sum(each.loaded_tokens.get("disk", 0) for each in admissions)
    return {"device": total - host - storage, "host": host, "storage": storage}
