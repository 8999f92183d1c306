"""The one log line of each request. It holds counts, and never prompt text."""

import logging

from radix.tokens import WIDTH
from runtime.front.generation import Record

log = logging.getLogger("radixserve")


def log_request(record: Record) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    total = len(record.prompt.tokens) // WIDTH
    parts = [f"id={record.job.id[:64]!a} tenant={record.job.tenant!a} prompt={total}"]
    if admission := record.admission:
        parts.append(f"cached={admission.cached_tokens} ({admission.cached_tokens / total:.0%})")
        parts += [f"{tier}={count}" for tier, count in admission.loaded_tokens.items()]
        if record.prompt.breakpoints:
            usage = admission.usage
            parts.append(f"read={usage.cache_read_input_tokens} written={usage.cache_creation_input_tokens}")
            parts.append(f"plain={usage.input_tokens}")
        if miss := admission.miss:
            parts.append(f"miss={miss.reason}")
            place = {"block": miss.block, "offset": miss.token_offset, "lost": miss.tokens_lost}
            parts += [f"{name}={value}" for name, value in place.items() if value is not None]
    parts.append(f"output={record.output_tokens} finish={record.finish}")
    if record.ttft_s is not None:
        parts.append(f"ttft={record.ttft_s * 1000:.0f}ms")
    log.info("%s total=%.0fms", " ".join(parts), record.duration_s * 1000)
