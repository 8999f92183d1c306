import gc
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.models import make_checkpoint

pytest_plugins = ["tests.support.fixtures"]

# torch, transformers and the SDKs make millions of objects. At Python's default, visiting them is 7% of the time.
gc.set_threshold(50_000)
# Set before numpy is imported. Its threads spin between the small products of Triton's interpreter.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("ci", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("deep", settings.get_profile("ci"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))

if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which `transformers` may do

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with Ctrl-C ignored


def pytest_collection_finish():
    gc.freeze()  # what the imports have made lives to the end


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a tokenizer and a ChatML template. Do not change its files."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
