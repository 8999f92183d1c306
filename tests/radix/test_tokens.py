import numpy as np
import pytest

from radix import RadixCache, pack


@pytest.mark.parametrize("form", [list, tuple, np.array, pack, lambda tokens: np.array(tokens, np.uint16)])
def test_tokens_may_come_in_any_form(form):
    cache = RadixCache(10)
    cache.insert(form([5, 6, 7]))
    assert cache.peek([5, 6, 8]).length == 2


@pytest.mark.parametrize("wrong", [[1.5], [2**40], "text", b"abc", np.ones((2, 2), int), np.array([2**40]), np.ones(2)])
def test_what_is_not_tokens_is_refused(wrong):
    with pytest.raises(ValueError, match="token"):
        RadixCache(10).insert(wrong)
