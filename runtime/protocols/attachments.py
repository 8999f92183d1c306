"""What the model is shown in place of an attachment that it cannot take.

An agent resends its whole history, so a 400 for one screenshot in a tool's result would end the agent for good.
"""

from typing import Literal, TypeAlias

Attachment: TypeAlias = Literal["image", "system_image", "audio", "video", "file"]

_LINES_AND_NOTICES: dict[Attachment, tuple[str, str]] = {
    "image": (
        "[An image was here. This model cannot see images.]",
        "this model cannot see images, so each was replaced by a line of text that says so",
    ),
    "system_image": (
        "[An image was here. It cannot be shown in this place.]",
        "images in system and developer messages were each replaced by a line of text; put them in a user's message",
    ),
    "audio": (
        "[A recording was here. This model cannot hear audio.]",
        "this model cannot hear audio, so each recording was replaced by a line of text that says so",
    ),
    "video": (
        "[A video was here. This model cannot see videos.]",
        "this model cannot see videos, so each was replaced by a line of text that says so",
    ),
    "file": (
        "[A file, such as a PDF, was here. This model can only read text.]",
        "this server opens no files or PDFs, so each was replaced by a line of text that says so; send their text",
    ),
}


def stand_in(attachment: Attachment, notices: list[str], reason: str = "") -> str:
    """The line that takes an attachment's place. The notice for the caller, with `reason`, is added to `notices`."""
    line, notice = _LINES_AND_NOTICES[attachment]
    notices.append(f"{notice}: {reason}" if reason else notice)
    return line
