"""Tools that the caller runs, but declares only by type, because the hosted models were trained on their schemas.

An open model must be told. The arguments are those that the callers' own handlers take.
"""

from typing import Any, NamedTuple


class BuiltInTool(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any]


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _value(kind: str, description: str) -> dict[str, Any]:
    return {"type": kind, "description": description}


def _file_arguments(*more_commands: str, inserted: str = "insert_text") -> dict[str, Any]:
    """`inserted` is the argument with the text for `insert`, which the early editors named otherwise."""
    line_range = _value("array", "For view: the first and the last line to show, from 1. A last of -1 means the end.")
    arguments = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *more_commands]},
        "path": _value("string", "The file or directory."),
        "view_range": line_range | {"items": {"type": "integer"}},
        "file_text": _value("string", "For create: all the text of the file."),
        "old_str": _value("string", "For str_replace: the text to replace. It must occur exactly once in the file."),
        "new_str": _value("string", "For str_replace: the text to put in its place."),
        "insert_line": _value("integer", "For insert: the line after which to insert. 0 is the top of the file."),
    }
    if inserted in arguments:
        return arguments | {inserted: _value("string", "For str_replace and insert: the new text.")}
    return arguments | {inserted: _value("string", "For insert: the new text.")}


def _editor(name: str, arguments: dict[str, Any]) -> BuiltInTool:
    description = "Shows, creates and edits text files. Viewing a directory lists it."
    return BuiltInTool(name, description, _object(arguments, "command", "path"))


_BASH = BuiltInTool(
    "bash",
    "Runs a command in a bash shell, and returns its output. The shell keeps its state from one call to the next.",
    _object(
        {
            "command": _value("string", "The command line. Give it unless you restart."),
            "restart": _value("boolean", "Start a new shell, and run nothing."),
        }
    ),
)
_FIRST_EDITOR = _editor("str_replace_editor", _file_arguments("undo_edit", inserted="new_str"))
_MEMORY = BuiltInTool(
    "memory",
    "Keeps your notes as files under /memories, where they outlast this conversation. "
    "View /memories before you start on a task, and write down there what you will need later.",
    _object(
        _file_arguments("delete", "rename")
        | {
            "old_path": _value("string", "For rename, in place of path: the present path."),
            "new_path": _value("string", "For rename: the new path."),
        },
        "command",
    ),
)
_WAIT = BuiltInTool(
    "wait",
    "Waits for the next result of a call that is still running. Use it when you have nothing else to do.",
    _object({"timeout_seconds": _value("integer", "Stop waiting after this many seconds.")}),
)

BUILT_IN_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "memory_20250818": _MEMORY,
    "text_editor_20241022": _FIRST_EDITOR,
    "text_editor_20250124": _FIRST_EDITOR,
    "text_editor_20250429": _editor("str_replace_based_edit_tool", _file_arguments(inserted="new_str")),
    "text_editor_20250728": _editor("str_replace_based_edit_tool", _file_arguments()),
    "wait_20261101": _WAIT,
}
