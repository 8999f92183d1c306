"""Takes a custom tool's text out of the JSON arguments in which the model writes it, while they still grow."""

import json
import re

from runtime.prompt.marks import well_formed

_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')  # up to the first value, whatever its key
# Whole characters of a string. The first half of a surrogate pair waits until it is known what follows.
_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+
        | \\["\\/bfnrt]
        | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[dD][c-fC-F][0-9a-fA-F]{2} | (?= [^\\] | \\[^u] | \\u[0-9a-fA-F]{4}) )
        | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
    )*+""",
    re.VERBOSE,
)


class CustomInput:
    def __init__(self) -> None:
        self.is_complete = False
        self._has_opened = False
        self._unread = ""

    def feed(self, arguments: str) -> str:
        """Take more of the arguments, and return more of the text."""
        if self.is_complete:
            return ""
        self._unread += arguments
        if not self._has_opened:
            opening = _OPENING.match(self._unread)
            if opening is None:
                return ""
            self._has_opened = True
            self._unread = self._unread[opening.end() :]
        characters = _CHARACTERS.match(self._unread)
        assert characters is not None
        self._unread = self._unread[characters.end() :]
        self.is_complete = self._unread.startswith('"')
        return well_formed(json.loads(f'"{characters[0]}"', strict=False))
