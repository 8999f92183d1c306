"""A card that cannot run the kernels gets one line at the start. The cards here are made up."""

import logging
import sysconfig
from unittest import mock

import pytest
import torch

from radix_kernels.interface import KernelTooLargeError
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution import cards, loading, placement
from runtime.execution.graphs import Graphs
from runtime.execution.loading import Loading, load_runner
from runtime.execution.machine import Memory
from runtime.model.config import ModelConfig
from tests.support.cards import properties_of

triton = pytest.importorskip("triton")

CARD = torch.device("cuda", 0)
needs_interpreter = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="Triton is set up for a real card")


@pytest.fixture
def start(monkeypatch, tiny_model):
    """Runs the part of a start that comes before the weights, for a bfloat16 model on a card of some capability."""
    monkeypatch.setattr(loading, "choose_device", lambda name: CARD)
    monkeypatch.setattr(loading, "device_memory", lambda device: Memory(10**10, 10**10))
    monkeypatch.setattr(cards, "_launch_one_kernel", lambda device: None)

    def run(capability, **flags):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties_of(capability))
        return Loading(Config(**flags), tiny_model, ModelConfig.load(tiny_model))

    return run


def refusal(function, *arguments, **keywords):
    with pytest.raises(ConfigError) as caught:
        function(*arguments, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_ampere_and_newer_keep_bfloat16_and_say_nothing(start, capability, caplog):
    assert start(capability)._dtype == "bfloat16"
    assert not caplog.records


def test_a_card_without_bfloat16_takes_float16_and_says_so(start, caplog):
    assert start(75)._dtype == "float16"
    assert "Some Card (sm_75) has no bfloat16, so the model runs in float16" in caplog.text
    assert start(75, dtype="float32")._dtype == "float32"
    assert start(75, attention_backend="torch")._dtype == "bfloat16"  # which torch emulates


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"dtype": "bfloat16"}, "--dtype float16"),
        ({"kv_cache_dtype": "bfloat16"}, "--kv-cache-dtype float16"),
        ({"tp_size": 2}, "--dtype float16"),
    ],
    ids=str,
)
def test_bfloat16_is_refused_where_it_cannot_be_replaced(start, flags, advice):
    assert f"Some Card (sm_75) has no bfloat16; pass {advice}" in refusal(start, 75, **flags)


def test_a_card_older_than_turing_is_sent_to_the_torch_kernels(start):
    message = refusal(start, 70)
    assert "Some Card (sm_70) is too old" in message and "--attention-backend torch" in message
    start(70, attention_backend="torch")


def test_an_amd_card_is_not_taken_for_the_h100_whose_number_it_reports(start, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    message = refusal(start, 90)
    assert "ROCm" in message and "--attention-backend torch" in message
    start(90, attention_backend="torch")


@pytest.fixture
def building(start, monkeypatch, tmp_path):
    """The first launch has Triton build a C module, as it does on a real card."""
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(cards, "_launch_one_kernel", lambda _: compile_module_from_src("#include <Python.h>", "some"))


@pytest.mark.parametrize(("variable", "wanted"), [("PATH", "gcc or clang"), ("CC", "/nowhere")])
def test_a_missing_c_compiler_is_named(start, building, monkeypatch, variable, wanted):
    monkeypatch.setenv(variable, "/nowhere")
    message = refusal(start, 86)
    assert message.startswith(f"Triton needs a C compiler, and found no {wanted}; install")
    assert "--attention-backend torch" in message


def test_missing_python_headers_are_named(start, building, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")  # a compiler that is there, and fails
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
    assert refusal(start, 86).startswith(f"Triton needs {tmp_path}/Python.h, which is missing; install")


def test_any_other_failure_of_the_first_launch_gives_its_first_line(start, monkeypatch):
    def fail(device):
        raise AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up")

    monkeypatch.setattr(cards, "_launch_one_kernel", fail)
    monkeypatch.setattr(cards, "_missing_build_tool", lambda: None)
    assert "on Some Card (sm_86) (AssertionError: libcuda.so cannot found!); pass" in refusal(start, 86)


@needs_interpreter
def test_the_check_of_a_card_launches_a_real_kernel(monkeypatch):
    from radix_kernels.gpu.layers import scale

    launch = mock.Mock(wraps=scale.run)
    monkeypatch.setattr(scale, "run", launch)
    cards._launch_one_kernel(torch.device("cpu"))
    assert launch.call_args.args[0].tolist() == [[2]]


def test_a_torch_without_kernels_for_the_card_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors")

    monkeypatch.setattr(torch.Tensor, "add", fail)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties_of(70))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    message = refusal(placement.choose_device, "cpu")
    assert "has no kernels for Some Card (sm_70), only for sm_75, sm_90; install a build" in message


@needs_interpreter
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_kernel_that_turns_out_too_large_ends_the_warm_up_with_one_line(tiny_model, monkeypatch):
    from radix_kernels.gpu.attention import attend

    def fail(*_, **__):
        raise triton.OutOfResources(131072, 101376, "shared memory")

    monkeypatch.setattr(attend, "run", fail)
    config = Config(device="cpu", attention_backend="triton", max_total_tokens=256)
    assert refusal(load_runner, config, tiny_model) == (
        "the kernel `attend` needs more shared memory than this card has (131072 > 101376); "
        "pass --attention-backend torch, which is slower"
    )


def test_such_a_kernel_is_not_taken_for_a_failure_to_capture_graphs(tiny_model, monkeypatch):
    def fail():
        raise KernelTooLargeError

    runner = load_runner(Config(device="cpu", attention_backend="torch", max_total_tokens=256), tiny_model)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", fail)
    with pytest.raises(KernelTooLargeError):
        Graphs(runner.model, None, 256, 16).capture(runner.table)


@pytest.mark.parametrize(
    ("backend", "notice"), [("torch", "one token at a time"), ("triton", "still depend on the batch"), ("numba", None)]
)
def test_deterministic_mode_tells_its_price_or_its_limit(tiny_model, backend, notice, caplog):
    config = Config(device="cpu", attention_backend=backend, enable_deterministic_inference=True, threads=2)
    with caplog.at_level(logging.WARNING, "radixserve"):
        Loading(config, tiny_model, ModelConfig.load(tiny_model))
    assert notice in caplog.text if notice else not caplog.text
    assert torch.get_num_threads() == 1
