"""`/v1/models`. One reply serves Anthropic's SDK and OpenAI's, because their fields do not clash."""

from runtime.protocols.call import Call, Json


async def list_models(call: Call) -> Json:
    name = call.model_name
    is_other_page = name in (call.query.get("after_id"), call.query.get("before_id"))
    if is_other_page:
        return {"object": "list", "data": [], "has_more": False, "first_id": None, "last_id": None}
    return {"object": "list", "data": [await get_model(call)], "has_more": False, "first_id": name, "last_id": name}


async def get_model(call: Call) -> Json:
    """Any name means the served model, as it does in a request."""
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
