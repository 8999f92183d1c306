"""`/v1/models`. One reply serves Anthropic's SDK and OpenAI's, because their fields do not clash."""

from runtime.protocols.call import Call, Json


async def list_models(call: Call) -> Json:
    names = call.service.config.model_names
    if (after := call.query.get("after_id")) in names:
        names = names[names.index(after) + 1 :]
    if (before := call.query.get("before_id")) in names:
        names = names[: names.index(before)]
    first, last = (names[0], names[-1]) if names else (None, None)
    models = [_model(call, name) for name in names]
    return {"object": "list", "data": models, "has_more": False, "first_id": first, "last_id": last}


async def get_model(call: Call) -> Json:
    """Any name means the served model, as it does in a request."""
    name = call.query["name"]
    return _model(call, name if name in call.service.config.model_names else call.model_name)


def _model(call: Call, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "radixserve",
        "root": call.model_name,
        "max_model_len": call.context_length,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": call.context_length - 1,
        "max_tokens": call.context_length - 1,
    }
