"""What turning one request into text may cost, so that a small request cannot grow into a large one.

A call into C holds the GIL for as long as its input is large, and all streams wait meanwhile. So whatever goes into a
prompt is measured before it is copied, searched or repeated, against a size that no text within the context reaches.
"""

import time

from runtime.errors import InvalidRequestError, PromptTooLongError

MIN_CHARACTERS = 4 << 20
MIN_REPEATED_CHARACTERS = 1 << 20  # tokenizing takes over 100 bytes for each
CHARACTERS_PER_TOKEN = 16  # of the context; prose and code have about 4
RENDER_CPU_S = 5.0
MAX_COUNTED_TOKENS = 1 << 20  # for a prompt that need not fit a context

_USUAL_CHARACTERS_PER_TOKEN = 4


class Budget:
    """For one request, on the thread that makes it. `max_tokens` is None if the prompt need not fit a context."""

    def __init__(self, max_tokens: int | None = None) -> None:
        self.max_tokens = max_tokens
        self.max_characters = max(MIN_CHARACTERS, CHARACTERS_PER_TOKEN * (max_tokens or 0))
        self._spent_characters = 0
        self._repeated_characters = 0
        self._deadline_s = time.thread_time() + RENDER_CPU_S

    def spend(self, num_characters: int) -> None:
        """Count one more part of the request."""
        self._spent_characters += num_characters
        self.check_size(self._spent_characters)

    def repeat(self, num_characters: int) -> None:
        """Count a part that the request holds only once, so that no limit on its body has counted it."""
        self._repeated_characters += num_characters
        if self._repeated_characters > max(MIN_REPEATED_CHARACTERS, CHARACTERS_PER_TOKEN * (self.max_tokens or 0)):
            raise self.too_long(self._repeated_characters)

    def check_size(self, num_characters: int) -> None:
        """Check one whole form of the prompt."""
        if num_characters > self.max_characters:
            raise self.too_long(num_characters)

    def check_time(self) -> None:
        if time.thread_time() > self._deadline_s:
            raise InvalidRequestError(
                f"the model's chat template needs more than {RENDER_CPU_S:g} s for this conversation; "
                "send fewer messages or tools"
            )

    def too_long(self, num_characters: int) -> InvalidRequestError:
        if self.max_tokens:
            return PromptTooLongError(num_characters // _USUAL_CHARACTERS_PER_TOKEN, self.max_tokens)
        return InvalidRequestError(
            f"prompt is too long: it comes to at least {num_characters:,} characters; count it in parts"
        )
