"""What the server says about itself, in the shapes that SGLang's gateways read. No reply holds an API key."""

import dataclasses
from importlib.metadata import version

from runtime.images.sight import Blindness
from runtime.protocols.call import Call, Json


async def model_info(call: Call) -> Json:
    service = call.service
    return {
        "model_path": service.config.model_path,
        "served_model_name": call.model_name,
        "tokenizer_path": service.config.tokenizer_path or service.config.model_path,
        "is_generation": True,
        "model_type": service.model.model_type,
        "architectures": service.model.architectures,
        "vocab_size": service.model.vocab_size,
        "has_image_understanding": not isinstance(service.sight, Blindness),
        "has_audio_understanding": False,
    }


async def server_info(call: Call) -> Json:
    """The flags, with the values that were chosen for those left open."""
    service = call.service
    info = service.info
    limits = info.limits
    flags = {name: value for name, value in dataclasses.asdict(service.config).items() if not name.endswith("_key")}
    return flags | {
        "version": version("radixserve"),
        "status": "ready" if service.alive else "stopped",
        "served_model_name": call.model_name,
        "tokenizer_path": service.config.tokenizer_path or service.config.model_path,
        "device": info.device,
        "dtype": info.dtype,
        "kv_cache_dtype": info.kv_dtype,
        "kv_bytes_per_token": info.kv_bytes_per_token,
        "attention_backend": info.backend,
        "context_length": limits.context_length,
        "max_req_input_len": limits.context_length - 1,
        "max_total_tokens": limits.capacity,
        "max_total_num_tokens": limits.capacity,
        "max_running_requests": limits.max_running,
        "chunked_prefill_size": limits.step_tokens,
        "speculative_algorithm": "suffix" if service.config.max_draft_tokens else "none",
        "speculative_num_draft_tokens": service.config.max_draft_tokens,
        "lease_budget_tokens": service.budget_tokens,
        "internal_states": [{"effective_max_running_requests_per_dp": limits.max_running}],
    }
