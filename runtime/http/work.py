"""How much work a request's prompt really took. One that was aborted may have computed only a part of it."""

from runtime.front.generation import Record


def computed_tokens(record: Record) -> int:
    if not (admission := record.admission):
        return 0
    return admission.usage.prompt_tokens - admission.cached_tokens - record.unreached_tokens


def lost_tokens(record: Record) -> int:
    """Of the computed tokens, those that its conversation had computed before."""
    if not (record.admission and record.admission.loss):
        return 0
    return min(record.admission.loss.tokens_lost, computed_tokens(record))
