"""The line that the server logs for each request. It holds counts, and never prompt text."""

import logging

from radix.tokens import WIDTH
from runtime.front.generation import Record
from runtime.front.job import Admission

log = logging.getLogger("radixserve")


def log_request(record: Record) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    num_prompt_tokens = len(record.prompt.tokens) // WIDTH
    parts = [f"id={record.job.id[:64]!a} tenant={record.job.tenant!a} prompt={num_prompt_tokens}"]
    if record.admission:
        parts += _cache_parts(record.admission, num_prompt_tokens, is_marked=bool(record.prompt.breakpoints))
    parts.append(f"output={record.output_tokens} finish={record.finish}")
    if (drafts := record.acceptance).drafted:
        parts.append(f"steps={drafts.steps} drafted={drafts.drafted} accepted={drafts.accepted}")
    if record.ttft_s is not None:
        parts.append(f"ttft={record.ttft_s * 1000:.0f}ms")
    log.info("%s total=%.0fms", " ".join(parts), record.duration_s * 1000)


def _cache_parts(admission: Admission, num_prompt_tokens: int, *, is_marked: bool) -> list[str]:
    parts = [f"cached={admission.cached_tokens} ({admission.cached_tokens / num_prompt_tokens:.0%})"]
    parts += [f"{tier}={count}" for tier, count in admission.loaded_tokens.items()]
    if is_marked:
        usage = admission.usage
        parts.append(f"read={usage.cache_read_input_tokens} written={usage.cache_creation_input_tokens}")
        parts.append(f"plain={usage.input_tokens}")
    if miss := admission.miss:
        parts.append(f"miss={miss.reason}")
        place = {"block": miss.block, "offset": miss.token_offset, "lost": miss.tokens_lost}
        parts += [f"{name}={value}" for name, value in place.items() if value is not None]
    if loss := admission.loss:
        parts.append(f"loss={loss.reason} loss_tokens={loss.tokens_lost}")
        parts += [f"loss_block={loss.block}"] if loss.block else []
        parts.append(f"loss_offset={loss.token_offset}")
    return parts
