"""What a server says about itself, in the shapes that SDKs and SGLang's gateways read. No reply has a key in it."""

import asyncio
import dataclasses
from contextlib import suppress
from importlib.metadata import version

from starlette.responses import Response

from runtime.errors import EngineError, OverloadedError
from runtime.front.job import Job
from runtime.protocols.batch import submit
from runtime.protocols.call import Call, Json
from runtime.scheduling.request import SamplingParams

_HEALTH_TENANT = "(health)"


async def health(call: Call) -> Response:
    """Waits for no step, so that a long prefill does not look like a fault."""
    if not call.service.alive:
        raise EngineError("the engine has stopped")
    return Response()


async def health_generate(turn: asyncio.Lock, call: Call) -> Response:
    """Needs no key, so the checks take turns: however many come, they add one request to the queue."""
    params = SamplingParams(max_new_tokens=1, temperature=0.0)
    job = Job(id=f"health-{call.id}", tenant=_HEALTH_TENANT, prompt=[0], params=params, store=False)
    with suppress(OverloadedError):  # busy is not broken
        async with turn:
            with await submit(call.service, [job]) as batch:
                await batch.finish()
    return Response()


async def list_models(call: Call) -> Json:
    """One reply for both SDKs, whose fields do not clash."""
    name = call.model_name
    data = [] if name in (call.query.get("after_id"), call.query.get("before_id")) else [await get_model(call)]
    edge = name if data else None
    return {"object": "list", "data": data, "has_more": False, "first_id": edge, "last_id": edge}


async def get_model(call: Call) -> Json:
    """Every name is the served model, as in a request."""
    context_length = call.service.info.limits.context_length
    return {
        "id": call.model_name,
        "object": "model",
        "created": 0,
        "owned_by": "radixserve",
        "root": call.model_name,
        "max_model_len": context_length,
        "type": "model",
        "display_name": call.model_name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context_length - 1,
        "max_tokens": context_length - 1,
    }


async def model_info(call: Call) -> Json:
    service = call.service
    return {
        "model_path": service.config.model_path,
        "served_model_name": call.model_name,
        "tokenizer_path": service.config.model_path,
        "is_generation": True,
        "model_type": service.model.model_type,
        "architectures": service.model.architectures,
        "vocab_size": service.model.vocab_size,
        "has_image_understanding": False,
        "has_audio_understanding": False,
    }


async def server_info(call: Call) -> Json:
    """The flags, with the values that were chosen for those left open."""
    service, info, limits = call.service, call.service.info, call.service.info.limits
    flags = {name: value for name, value in dataclasses.asdict(service.config).items() if not name.endswith("_key")}
    return (
        {"tp_size": 1, "dp_size": 1}
        | flags
        | {
            "version": version("radixserve"),
            "status": "ready" if service.alive else "stopped",
            "served_model_name": call.model_name,
            "tokenizer_path": service.config.model_path,
            "device": info.device,
            "dtype": info.dtype,
            "kv_cache_dtype": info.kv_dtype,
            "kv_bytes_per_token": info.kv_bytes_per_token,
            "attention_backend": info.backend,
            "context_length": limits.context_length,
            "max_req_input_len": limits.context_length - 1,
            "max_total_tokens": limits.capacity,
            "max_total_num_tokens": limits.capacity,
            "max_running_requests": limits.max_rows,
            "chunked_prefill_size": limits.step_tokens,
            "lease_budget_tokens": service.budget_tokens,
            "internal_states": [{"effective_max_running_requests_per_dp": limits.max_rows}],
        }
    )
