from functools import cache

import pytest

from tests.support.vision import write_vision_case


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Do not change these folders."""
    return cache(lambda name: write_vision_case(tmp_path_factory.mktemp(name), name))
