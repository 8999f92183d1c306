"""The pieces of a reply that several protocols have in common."""

from collections.abc import Iterable

from msgspec import Raw, Struct, json, to_builtins

from runtime.front.job import Admission, Job
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta, ThinkingDelta
from runtime.protocols.call import Json
from runtime.protocols.caller import new_id


class ReplyPart(Struct):
    """A run of text or thinking, or one tool call, whose text is then its arguments."""

    kind: type[TextDelta | ThinkingDelta | CallStart]
    pieces: list[str]
    name: str = ""
    id_suffix: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def join_deltas(deltas: Iterable[Delta]) -> list[ReplyPart]:
    """Join the deltas of a stream into the parts of a whole reply."""
    parts: list[ReplyPart] = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            parts.append(ReplyPart(CallStart, [], delta.name, delta.id_suffix))
        elif isinstance(delta, CallDelta):
            parts[-1].pieces.append(delta.json)
        elif parts and parts[-1].kind is type(delta):
            parts[-1].pieces.append(delta.text)
        elif delta.text:
            parts.append(ReplyPart(type(delta), [delta.text]))
    return parts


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


def engine_usage(job: Job, admission: Admission) -> Json:
    """`usage.engine`: the token-granular hit, and why the bill shows no more of it."""
    usage = {"cached_tokens": admission.cached_tokens, "miss": to_builtins(admission.miss)}
    if admission.loaded_tokens:
        usage["loaded_tokens"] = admission.loaded_tokens
    if job.notices:
        usage["notice"] = "; ".join(dict.fromkeys(job.notices))
    return usage


def hits_by_source(*admissions: Admission) -> dict[str, int] | None:
    """SGLang's `cached_tokens_details`: where the hits came from, or None if there were none."""
    total = sum(each.cached_tokens for each in admissions)
    if not total:
        return None
    host = sum(each.loaded_tokens.get("host", 0) for each in admissions)
    storage = sum(each.loaded_tokens.get("disk", 0) for each in admissions)
    return {"device": total - host - storage, "host": host, "storage": storage}
