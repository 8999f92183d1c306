"""An error survives the way back from a process pool."""

import pickle

import pytest

from radix.invariants import InvariantError
from runtime.checkpoint.gguf.folder import RefusedFileError
from runtime.errors import OverloadedError, PromptTooLongError
from runtime.prompt.templates.template import TemplateRefusalError


@pytest.mark.parametrize(
    "error",
    [
        PromptTooLongError(9, 8),
        TemplateRefusalError("roles must alternate"),
        RefusedFileError("no such architecture", {"hidden_size": 8}),
        InvariantError("every slot is in one place"),
        OverloadedError("the queue is full"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_pickled_error_keeps_its_type_its_message_and_its_fields(error):
    error.index = 3
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
