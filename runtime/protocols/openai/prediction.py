"""OpenAI's `prediction`: the reply that the caller expects. It is a source of drafts, and changes no token."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from radix.tokens import WIDTH, pack
from runtime.front.job import Job
from runtime.front.service import Service
from runtime.prompt.prediction import count_accepted, encode_prediction
from runtime.protocols.batch import Submission
from runtime.protocols.bodies import MAX_BLOCKS
from runtime.protocols.call import Json
from runtime.protocols.sampling import with_notices


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class Prediction(Struct):
    type: Literal["content"]
    content: str | Annotated[list[_TextPart], Meta(max_length=MAX_BLOCKS)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


async def with_prediction(service: Service, job: Job, prediction: Prediction | None) -> Job:
    if prediction is None:
        return job
    if not service.config.max_draft_tokens:
        notice = "prediction: it was not used, since this server makes no drafts (--speculative-algorithm)"
        return with_notices(replace(job, prediction=b""), [notice])
    return await service.in_worker(job.tenant, _tokenized, service, job, prediction)


def _tokenized(service: Service, job: Job, prediction: Prediction) -> Job:
    # The bound is not `max_tokens`, because a short reply may repeat any part of a long prediction.
    max_tokens = service.info.limits.context_length
    starts_reply = not (job.conversation and job.conversation.prefill)
    ids, is_cut = encode_prediction(service.codec.tokenizer, prediction.text, max_tokens, starts_reply=starts_reply)
    known = [id for id in ids if id < service.model.vocab_size]  # a tokenizer may have more ids than its model
    job = replace(job, prediction=pack(known))
    notice = f"prediction: it is too long for the context, so only its first {len(known):,} tokens were used"
    return with_notices(job, [notice]) if is_cut else job


async def prediction_usage(service: Service, batch: Submission) -> Json:
    """The fields for `usage`, once all choices have finished. Each choice counts the whole prediction."""
    job = batch.choices[0].job
    if job.prediction is None:
        return {}
    outputs = [choice.tokens for choice in batch.choices]
    accepted = await service.in_worker(job.tenant, count_accepted, job.prediction, outputs)
    rejected = len(job.prediction) // WIDTH * len(outputs) - accepted
    details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
    return {"completion_tokens_details": details}
