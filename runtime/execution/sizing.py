"""How large the pool, the context and a step are: a pure function of the flags, the model and the memory.

The longest sequence always fits into the pool, with its state or windows. At the default context it fits twice.
"""

from radix_kernels.interface import RING_MULTIPLE
from runtime.config import Config, named_kv_dtype
from runtime.errors import ConfigError
from runtime.execution.machine import Memory
from runtime.model.config import ModelConfig
from runtime.model.place import Place
from runtime.model.weights import Weights, keeps_types
from runtime.model.weights.sizes import count_bytes
from runtime.scheduling.step import STATES_PER_SEQUENCE, Limits, image_slots

# The host's memory is shared with other programs. So there the pool takes only so many contexts, or so many tokens
# if that is more, and the states and checkpoints of as many requests as may run. And it takes at most this share of
# what is free, which local replicas divide among themselves.
_HOST_CONTEXTS = 8
_HOST_TOKENS = 65_536
_HOST_SHARE = 0.5
_HOST_ROWS = 64

_DEVICE_ROWS = 256
_DEVICE_FRACTION = 0.88
_LEAST_DEFAULT_TOKENS = 512
_MOST_SLOTS = 2**31 - 2  # their numbers are int32, and one more is scratch

_LEAST_VALUES = {
    "context_length": 2,
    "max_total_tokens": 4,
    "chunked_prefill_size": 1,
    "max_running_requests": 1,
    "threads": 1,
}


def gigabytes(num_bytes: float) -> str:
    return f"{max(0, num_bytes) / 1e9:.2f} GB"


def check_sizes(config: Config) -> None:
    """Refuse the sizes that no model and no amount of memory would allow."""
    for name, least in _LEAST_VALUES.items():
        if (value := getattr(config, name)) is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    if config.mem_fraction_static is not None and not 0 < config.mem_fraction_static <= 1:
        raise ConfigError(f"--mem-fraction-static must be above 0 and at most 1, not {config.mem_fraction_static}")


def choose_dtype(config: Config, model: ModelConfig, stored_dtype: str, device_type: str) -> str:
    """The type of the weights. On a GPU the activations have it too, while the CPU always computes in float32."""
    dtype = stored_dtype if config.dtype == "auto" else config.dtype
    if dtype != "float16" or device_type == "cpu" or not model.decoder.outgrows_float16:
        return dtype
    if config.dtype == "auto":
        return "bfloat16"
    raise ConfigError(
        f"the activations of a {model.model_type} model can overflow float16; pass --dtype bfloat16 or --dtype float32"
    )


def choose_kv_dtype(config: Config, dtype: str, device_type: str) -> str:
    """On the CPU it is float16 whatever the weights are, because bfloat16 would move logprobs by over 10 times more."""
    return named_kv_dtype(config.kv_cache_dtype, "float16" if device_type == "cpu" else dtype)


def count_weight_bytes(
    model: ModelConfig, weights: Weights, place: Place, dtype: str, backend: str, device_type: str
) -> int:
    if backend == "torch":  # on the CPU it computes with a float32 copy
        return count_bytes(model.decoder, place, weights, "float32" if device_type == "cpu" else dtype, widens=True)
    plain_dtype = None if keeps_types(weights, dtype, device_type) else dtype
    return count_bytes(model.decoder, place, weights, plain_dtype, widens=False)


def check_weights_fit(weight_bytes: int, memory: Memory, device: str) -> None:
    if weight_bytes > memory.free_bytes:
        raise ConfigError(
            f"too little memory on {device}: the weights need {gigabytes(weight_bytes)}, but only "
            f"{gigabytes(memory.free_bytes)} is free; free some, or use a smaller model"
        )


def choose_limits(
    config: Config,
    *,
    on_gpu: bool,
    memory: Memory,
    weight_bytes: int,
    token_bytes: int,
    model_context: int,
    checkpoint_slots: int = 0,
    window: int = 0,
    working_bytes: int = 0,
    image_block_tokens: int = 0,
) -> Limits:
    """`memory` is measured with the weights in place. `working_bytes` of it must stay free for steps and tables."""
    context = config.context_length or model_context
    step_tokens = config.chunked_prefill_size or (8192 if on_gpu else 512)
    max_rows = config.max_running_requests or (_DEVICE_ROWS if on_gpu else _HOST_ROWS)
    if image_block_tokens:  # an image is computed in one step, beside a token of each running request
        step_tokens = max(step_tokens, image_block_tokens + max_rows)
    if window and not working_bytes:  # where nothing is measured, the table of window slots is counted at least
        window_slots = checkpoint_slots // window
        working_bytes = 4 * max_rows * window_slots * ring_length(window, step_tokens, context)
    free_bytes = max(memory.free_bytes - working_bytes, 0)
    # What one sequence needs beside its tokens' own slots: its state or window, and its checkpoints.
    state_slots = STATES_PER_SEQUENCE * checkpoint_slots + image_slots(image_block_tokens, checkpoint_slots, window)

    if capacity := config.max_total_tokens:
        _check_given_capacity(capacity, token_bytes, free_bytes, state_slots, window)
    else:
        if on_gpu or config.mem_fraction_static:
            room = min(_room_within_fraction(config, memory, weight_bytes), free_bytes)
        else:
            wanted_tokens = max(_HOST_CONTEXTS * context, _HOST_TOKENS) + _HOST_ROWS * state_slots
            share = _HOST_SHARE / config.num_local_replicas
            room = min(share * free_bytes, wanted_tokens * token_bytes)
        capacity = min(int(room // token_bytes), _MOST_SLOTS)
        if capacity < (least := state_slots + _LEAST_DEFAULT_TOKENS):
            raise ConfigError(
                f"too little memory: the weights leave {gigabytes(room)} for the KV pool, under {least} tokens; "
                f"free some, raise --mem-fraction-static, or use a smaller model{_or_no_window(window)}"
            )

    if not config.context_length:
        # A context shorter than one checkpoint would free little: the states then take most of a sequence's room.
        context = min(context, max(capacity // 2 - state_slots, checkpoint_slots))
    if checkpoint_slots and not window:  # a window takes room only for the tokens that are in it
        # By default the pool has room for each running request's checkpoints too. The flag may leave it only its state.
        states_per_row = 1 if config.max_running_requests else STATES_PER_SEQUENCE
        max_rows = min(max_rows, capacity // (states_per_row * checkpoint_slots))
    return Limits(
        capacity=capacity,
        context_length=min(context, capacity - state_slots),
        max_rows=max_rows,
        step_tokens=step_tokens,
        steps_in_flight=2 if on_gpu else 1,
        checkpoint_slots=checkpoint_slots,
        window=window,
        image_block_tokens=image_block_tokens,
    )


def _room_within_fraction(config: Config, memory: Memory, weight_bytes: int) -> float:
    """The bytes that --mem-fraction-static leaves for the pool."""
    fraction = config.mem_fraction_static or _DEVICE_FRACTION
    # What lies outside the fraction stays free for activations, even where other programs hold memory.
    reserve = min(1 - fraction, 1 - _DEVICE_FRACTION) * memory.total_bytes
    return min(fraction * memory.total_bytes - weight_bytes, memory.free_bytes - reserve)


def _check_given_capacity(capacity: int, token_bytes: int, free_bytes: int, state_slots: int, window: int) -> None:
    if capacity * token_bytes > free_bytes:
        raise ConfigError(
            f"--max-total-tokens {capacity} needs {gigabytes(capacity * token_bytes)}, but only "
            f"{gigabytes(free_bytes)} is free; at most {free_bytes // token_bytes} tokens fit"
        )
    if capacity < (least := state_slots + _LEAST_VALUES["context_length"]):
        states = "windows" if window else "state and checkpoints"
        raise ConfigError(
            f"--max-total-tokens {capacity} has no room for a request: in this model, its {states} take as much "
            f"as {state_slots} tokens; use at least {least}, and more for a useful context{_or_no_window(window)}"
        )


def _or_no_window(window: int) -> str:
    return f", or --context-length {window}, within which the window never slides" if window else ""


def ring_length(window: int, step_tokens: int, context_length: int) -> int:
    """The positions of a row whose window slots the runner must know at once: those of a step, and a window before."""
    positions = min(window + step_tokens, context_length)
    return positions + -positions % RING_MULTIPLE
