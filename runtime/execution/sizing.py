"""How large the pool, the context and a step are: a pure function of the flags, the model and the memory.

The context never exceeds the pool, and the default context fits into it twice.
"""

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.machine import Memory
from runtime.scheduling.step import Limits

_HOST_CONTEXTS = 8  # the host's memory is shared with other programs, so the pool takes only so many contexts...
_HOST_TOKENS = 65_536  # ...or so many tokens if that is more...
_HOST_SHARE = 0.5  # ...and at most this share of what is free
_DEVICE_FRACTION = 0.88
_LEAST_DEFAULT_TOKENS = 512

_LEAST_VALUES = {
    "context_length": 2,
    "max_total_tokens": 4,
    "chunked_prefill_size": 1,
    "max_running_requests": 1,
    "threads": 1,
}


def gigabytes(num_bytes: float) -> str:
    return f"{max(0, num_bytes) / 1e9:.2f} GB"


def check_sizes(config: Config, model_context: int) -> None:
    """Refuse what no amount of memory would allow, before the weights are loaded."""
    for name, least in _LEAST_VALUES.items():
        if (value := getattr(config, name)) is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    if config.mem_fraction_static is not None and not 0 < config.mem_fraction_static <= 1:
        raise ConfigError(f"--mem-fraction-static must be above 0 and at most 1, not {config.mem_fraction_static}")
    if config.context_length and config.context_length > model_context:
        raise ConfigError(f"--context-length {config.context_length} exceeds the model's {model_context} positions")


def choose_limits(
    config: Config,
    *,
    on_gpu: bool,
    memory: Memory,
    weight_bytes: int,
    token_bytes: int,
    model_context: int,
    working_bytes: int = 0,
) -> Limits:
    """`memory` is measured with the weights in place. `working_bytes` of it must stay free for the steps."""
    free_bytes = max(memory.free_bytes - working_bytes, 0)
    context = config.context_length or model_context
    if capacity := config.max_total_tokens:
        if capacity * token_bytes > free_bytes:
            raise ConfigError(
                f"--max-total-tokens {capacity} needs {gigabytes(capacity * token_bytes)}, but only "
                f"{gigabytes(free_bytes)} is free; at most {free_bytes // token_bytes} tokens fit"
            )
    else:
        if on_gpu or config.mem_fraction_static:
            fraction = config.mem_fraction_static or _DEVICE_FRACTION
            # What lies outside the fraction stays free for activations, even where other programs hold memory.
            reserve = min(1 - fraction, 1 - _DEVICE_FRACTION) * memory.total_bytes
            room = min(fraction * memory.total_bytes - weight_bytes, memory.free_bytes - reserve, free_bytes)
        else:
            room = min(_HOST_SHARE * memory.free_bytes, max(_HOST_CONTEXTS * context, _HOST_TOKENS) * token_bytes)
        capacity = min(int(room // token_bytes), 2**31 - 2)  # slots are int32
        if capacity < _LEAST_DEFAULT_TOKENS:
            raise ConfigError(
                f"too little memory: the weights leave {gigabytes(room)} for the KV pool, under "
                f"{_LEAST_DEFAULT_TOKENS} tokens; free some, raise --mem-fraction-static, or use a smaller model"
            )
    return Limits(
        capacity=capacity,
        context_length=min(context, capacity if config.context_length else capacity // 2),
        max_rows=config.max_running_requests or (256 if on_gpu else 64),
        step_tokens=config.chunked_prefill_size or (8192 if on_gpu else 512),
        steps_in_flight=2 if on_gpu else 1,
    )
