"""Tells which API a body was written for, where one route or one file takes those of several."""

from typing import Any, Literal, TypeAlias

Api: TypeAlias = Literal["messages", "chat", "responses"]

_ROUTES: dict[str, Api] = {"chat/completions": "chat", "/messages": "messages", "/responses": "responses"}
_RESPONSES_FIELDS = {"input", "instructions", "previous_response_id"}
_MESSAGES_FIELDS = {"system", "thinking", "output_config", "stop_sequences", "diagnostics", "context_management"}
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_CHAT_FIELDS = {
    "chat_template_kwargs",
    "continue_final_message",
    "enable_thinking",
    "max_completion_tokens",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "stream_options",
}
_CHAT_PARTS = ("image_url", "input_audio", "audio_url", "video_url", "file", "refusal")


def api_of(fields: dict[str, Any], url: str = "") -> Api:
    """With no URL to tell, the surest signs decide. A body that has none is taken for the Messages API's."""
    for route, api in _ROUTES.items():
        if route in url:
            return api
    if "messages" not in fields and not _RESPONSES_FIELDS.isdisjoint(fields):
        return "responses"
    tools = _objects(fields.get("tools"))
    messages = _objects(fields.get("messages"))
    parts = [part for message in messages for part in _objects(message.get("content"))]
    if (
        isinstance(fields.get("tool_choice"), str)
        or any("function" in tool for tool in tools)
        or any(message.get("role") in ("tool", "developer") or "tool_calls" in message for message in messages)
        or any("prompt_cache_breakpoint" in part or part.get("type") in _CHAT_PARTS for part in parts)
    ):
        return "chat"
    if tools or not _MESSAGES_FIELDS.isdisjoint(fields) or any(part.get("type") in _MESSAGES_BLOCKS for part in parts):
        return "messages"
    is_chat = (
        not _CHAT_FIELDS.isdisjoint(fields)
        or any(message.get("role") == "system" for message in messages[:1])
        or any("reasoning_content" in message or "cache_control" in message for message in messages)
    )
    return "chat" if is_chat else "messages"


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
