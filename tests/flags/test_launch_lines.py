"""Launch lines and keywords in the ways of vLLM and SGLang, and the table that they go through."""

import dataclasses
import json
import re
import shlex
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.checkpoint.chat_templates import find_templates
from runtime.cli import peer_flags
from runtime.cli.arguments import read_arguments
from runtime.cli.flags import parse
from runtime.config import Config
from runtime.embedded.flags import to_config
from runtime.errors import ConfigError
from runtime.flags.peers import TABLE, Alias, Lacking, Needless
from runtime.flags.settings import FlagReader
from tests.support.server import ROOT

READER = FlagReader(Config, from_text=True)
NAMES = [name for row in TABLE for name in row.names.split()]
SUFFIX = {"speculative_algorithm": "suffix"}
THREE = {"speculative_num_draft_tokens": 3}


def read(line):
    return read_arguments(READER, shlex.split(line))


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            "a/b --tensor-parallel-size 4 --gpu-memory-utilization .85 --max-num-seqs=7 --max-model-len 9000",
            {"tp_size": 4, "mem_fraction_static": 0.85, "max_running_requests": 7, "context_length": 9000},
        ),
        ("--model a/b -tp 2 -pp=3 -dp 4 -q awq", {"tp_size": 2, "pp_size": 3, "dp_size": 4, "quantization": "awq"}),
        ("--model-path a/b --tp 2 --dp 4 --mem-frac 0.5", {"tp_size": 2, "dp_size": 4, "mem_fraction_static": 0.5}),
        (
            "a/b --max_model_len 32k --max_num_batched_tokens 8K",
            {"context_length": 32000, "chunked_prefill_size": 8192},
        ),
        ("a/b --context-length=32.3k", {"context_length": 32300}),
        ("a/b --max-model-len auto", {"context_length": None}),
        ("--max-model-len -1 a/b", {"context_length": None}),
        ("a/b --dtype half --kv-cache-dtype bf16", {"dtype": "float16", "kv_cache_dtype": "bfloat16"}),
        ("--enforce-eager a/b --no-enable-prefix-caching", {"disable_cuda_graph": True, "disable_radix_cache": True}),
        ("a/b --enforce-eager --no-enforce-eager --port 1 --port 2", {"disable_cuda_graph": False, "port": 2}),
        ("a/b --tp 2 --tensor-parallel-size 02 --model a/b", {"tp_size": 2}),
        ("a/b --api-key -x.y=z --revision=--odd", {"api_key": "-x.y=z", "revision": "--odd"}),
        ("a/b --served-model-name x y --seed 4294967295", {"served_model_name": ("x", "y"), "random_seed": 2**32 - 1}),
        ("--served-model-name x a/b", {"served_model_name": "x"}),
        ("--served-model-name x y --port 1 a/b", {"served_model_name": ("x", "y"), "port": 1}),
        ("--served-model-name x y --model a/b", {"served_model_name": ("x", "y")}),
        ("a/b --speculative-algorithm NGRAM --speculative-num-draft-tokens 3", SUFFIX | THREE),
        ("--speculative-algo nGram a/b --num-speculative-tokens 3", SUFFIX | THREE),
        ("--speculative-algorithm NONE a/b", {"speculative_algorithm": "none"}),
        ("""a/b --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""", SUFFIX | THREE),
        ("a/b -sc.method suffix -sc.num_speculative_tokens 3 -sc.model null", SUFFIX | THREE),
        ("a/b --generation-config vllm", {"sampling_defaults": "openai"}),
        ("a/b --generation-config auto", {"sampling_defaults": "model"}),
        ("--language-only a/b", {"language_model_only": True}),
        ("a/b --disable-multimodal --language-model-only", {"language_model_only": True}),
        ("a/b --mm-processor-kwargs.do_resize false", {"mm_processor_kwargs": '{"do_resize": false}'}),
        ("a/b --generation-config ./auto", {"generation_config": "./auto"}),
    ],
)
def test_a_peers_names_and_values_are_ours(line, settings):
    expected = {"model_path": "a/b"} | settings
    assert read(line) == (expected, [])
    Config(**expected)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--trust-remote-code", {}),
        ("--no-trust-remote-code", {}),
        ("--enable-auto-tool-choice", {}),
        ("--enable-metrics", {}),
        ("--no-enable-chunked-prefill", {}),
        ("--block-size 32", {}),
        ("--speculative-algorithm EAGLE3", SUFFIX),
        ("--speculative-algo NEXTN", SUFFIX),
        ("--speculative-algorithm standalone", SUFFIX),
        ("--spec-method qwen3_next_mtp", SUFFIX),
        ("""--speculative-config '{"method": "new", "model": "c/d", "num_speculative_tokens": 3}'""", SUFFIX | THREE),
        ("--speculative-config.model c/d", SUFFIX),
        ("--speculative-config.prompt_lookup_max 4", {}),
        ("--speculative-draft-model-path c/d", {}),
        ("--speculative-disable-by-batch-size 4", {}),
        ("--speculative-num-steps 3", {}),
        ("-cc.mode=3", {}),
        ("-O3", {}),
        ("--enable-multimodal", {}),
        ("--limit-mm-per-prompt.image 4", {}),
        ("--limit-mm-per-prompt.video 0", {}),
        ("--limit-mm-per-prompt image=4,video=0", {}),
        ("--limit-mm-per-prompt video=0,image=0", {"language_model_only": True}),
        ("--limit-mm-per-prompt.image.count 0", {"language_model_only": True}),
        ("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.audio 0", {"language_model_only": True}),
        ("""--limit-mm-data-per-request '{"image": 0}'""", {"language_model_only": True}),
        ("""--mm-process-config '{"image": {"max_pixels": 1024}}'""", {}),
        ("--mm-processor-cache-gb 0", {}),
        ("--allowed-local-media-path /pictures", {}),
        ("-ep", {}),
        ("--nnodes 1", {}),
        ("--data-parallel-backend mp", {}),
        ("--cpu-offload-gb 0.0", {}),
        ("--structured-outputs-config.backend xgrammar", {}),
        ("""--structured-outputs-config '{"backend": "guidance", "disable_any_whitespace": true}'""", {}),
        ("--kv-sharing-fast-prefill", {}),
        ("--log-error-stack", {}),
        ("--numa-bind", {}),
        ("""--allowed-headers '["*"]'""", {}),
        ("--response-role assistant", {}),
        ("--no-enable-lora", {}),
        ("--enable-prefix-caching", {"disable_radix_cache": False}),
        ("--chunked-prefill-size -1", {"chunked_prefill_size": None}),
        ("--attention-backend FLASH_ATTN", {"attention_backend": "auto"}),
        ("--load_format mistral", {"load_format": "auto"}),
    ],
)
def test_what_changes_no_answer_gets_a_notice_by_name(flags, settings):
    for line in f"a/b {flags}", f"{flags} a/b":
        values, [notice] = read(line)
        assert values == {"model_path": "a/b"} | settings
        assert notice.startswith(re.split(r"[ .]", flags)[0])


def test_flags_with_one_reason_share_a_notice_and_may_have_several_values():
    values, [notice] = read("a/b --cuda-graph-bs 1 2 4 --enable-torch-compile --port 1")
    assert values == {"model_path": "a/b", "port": 1}
    assert notice.startswith("--cuda-graph-bs, --enable-torch-compile have no effect: torch.compile")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-lora --lora-modules x=y z=w", "--enable-lora, --lora-modules are not supported: merge"),
        ("""--hf-overrides '{"rope_theta": 1}' --nnodes 2""", "--hf-overrides is not .*config.json.*--nnodes is not"),
        ("--hf-overrides.rope_theta 1", "--hf-overrides is not supported"),
        ("--hicache-io-backend direct", "--hicache-io-backend is not supported: .*--host-cache-tokens"),
        ("--data-parallel-backend ray", "--data-parallel-backend is not supported: .*--ray-address"),
        ("--structured-outputs-config.enable_in_reasoning true", "--structured-outputs-config is not supported"),
        ("--incremental-streaming-output", "--incremental-streaming-output is not supported"),
        ("--task embed", "--task is not supported"),
        ("--logprobs-mode processed_logprobs", "--logprobs-mode is not supported"),
        ("--scheduling-policy priority", "--scheduling-policy: 'priority' is not one of lpm, fcfs"),
        ("--attention-backend numbq", "'numbq' is not one of"),
        ("--speculative-algorithm nome", "'nome' is not one of auto, suffix, none"),
        ("--speculative-algorithm none --speculative-config.method ngram", "disagree"),
        ("--speculative-config ngram", "expected a JSON object"),
        ("--speculative-config.num_speculative_tokens many", "--speculative-config takes a whole number"),
        ("--tp 2 --tensor-parallel-size 4", "--tp and --tensor-parallel-size set one thing"),
        ("--enable-prefix-caching --disable-radix-cache", "disagree"),
        ("--generation-config vllm --sampling-defaults model", "disagree"),
        ("--max-modle-len 5", "no flag --max-modle-len; did you mean '--max-model-len'"),
        ("--max 5", "no flag --max"),
        ("--no-port", "no flag --no-port"),
        ("--zzz", "no flag --zzz; see --help"),
        ("-z", "no flag -z"),
        ("--port 1 -z 2", "no flag -z"),
        ("--max-model-len long", "--max-model-len takes a whole number, not 'long'"),
        ("--port --tp 2", "--port needs a value"),
        ("--enforce-eager maybe", "--enforce-eager takes no value"),
        ("--override-generation-config temperature=0", "expected a JSON object"),
        ("--default-chat-template-kwargs [] --default-chat-template-kwargs.a 1", "expected a JSON object"),
        ("--preferred-sampling-params.max_new_tokens 5", "max_new_tokens is not supported"),
        ("--config /no/such.yaml", "cannot read --config /no/such.yaml"),
        ("--model c/d", "two models are named"),
    ],
)
def test_a_refusal_names_the_flag(flags, message):
    with pytest.raises(ConfigError, match=message):
        read(f"a/b {flags}")


@pytest.mark.parametrize("flags", ["--hf-token sesame", "--api-key sesame sesame2", "--api_kee=sesame"])
def test_a_refusal_is_one_line_with_the_status_2_and_quotes_no_key(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(Config, ["a/b", *flags.split()], prog="", description="")
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("radixserve: error: ") and "sesame" not in line


def test_a_template_in_place_of_its_path_is_refused_with_the_fix(tmp_path):
    with pytest.raises(ConfigError, match="Give the path of a Jinja file"):
        find_templates(tmp_path, "{{ messages[0].content }}" * 20)


def test_dotted_flags_add_to_a_json_object():
    flag = "--default-chat-template-kwargs"
    values, _ = read(f"""{flag} '{{"a": {{"b": 1}}}}' {flag}.a.c_d=1.5 {flag}.on false {flag}.effort low""")
    expected = {"a": {"b": 1, "c_d": 1.5}, "on": False, "effort": "low"}
    assert json.loads(values["default_chat_template_kwargs"]) == expected


def test_the_command_line_wins_over_a_file(tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text(
        "model: a/b\ntensor_parallel_size: 2\nmax-model-len: 4K\nno-enable-prefix-caching: true\nenforce-eager: false\n"
        "async-scheduling: true\ntemplate-date: 2026-01-31\nserved-model-name: [x, y]\napi-key: 123\nrevision:\n"
        "override-generation-config:\n  top_k: 5\n"
    )
    values, [notice] = read(f"--config {path} --tp 4")
    assert notice.startswith(f"async-scheduling in {path} has no effect")
    assert Config(**values) == Config(
        model_path="a/b",
        tp_size=4,
        context_length=4096,
        disable_radix_cache=True,
        template_date="2026-01-31",
        served_model_name=("x", "y"),
        api_key="123",
        override_generation_config='{"top_k": 5}',
    )
    assert read(f"--config {path} c/d").values["model_path"] == "c/d"
    assert read(f"--served-model-name v w --config {path}").values["served_model_name"] == ("v", "w")
    for content, message in ("- port", "must be YAML"), ("a: b: c", "must be YAML"), ("prot: 1", "mean '--port'"):
        path.write_text(content)
        with pytest.raises(ConfigError, match=message):
            read(f"--config {path}")


def test_an_engine_takes_the_same_names(caplog):
    keywords = {"model": "a/b", "tensor_parallel_size": 2, "max_model_len": "2k", "dtype": "half", "seed": 0}
    keywords |= {"enable_prefix_caching": False, "trust_remote_code": True, "enable_lora": False, "quantization": None}
    keywords |= {"served_model_name": ["x", "y"], "default_chat_template_kwargs": {"on": True}}
    assert to_config(keywords) == Config(
        model_path="a/b",
        tp_size=2,
        context_length=2000,
        dtype="float16",
        random_seed=0,
        disable_radix_cache=True,
        served_model_name=("x", "y"),
        default_chat_template_kwargs='{"on": true}',
    )
    assert "trust_remote_code has no effect" in caplog.text
    for wrong, message in [
        ({"enable_lora": True}, "enable_lora is not supported"),
        ({"tp_size": 2, "tensor_parallel_size": 1}, "disagree"),
        ({"max_model_length": 1}, "did you mean 'max_model_len'"),
        ({"override_generation_config": {"top_k": object()}}, "cannot be written as JSON"),
    ]:
        with pytest.raises(ConfigError, match=message):
            to_config(wrong)


@pytest.mark.parametrize(
    ("keywords", "most"),
    [
        ({}, 15),
        ({"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 64}, 64),
        ({"speculative_algorithm": "none", "speculative_num_draft_tokens": 4}, 0),
        ({"speculative_algorithm": None}, 0),
        ({"speculative_config": None, "speculative_num_draft_tokens": None}, 15),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}}, 5),
    ],
)
def test_an_engine_sets_the_length_of_drafts(keywords, most):
    assert to_config(keywords).max_draft_tokens == most


@pytest.mark.parametrize("length", [-1, 65])
def test_the_length_of_drafts_is_bounded(length):
    with pytest.raises(ConfigError, match=f"--speculative-num-draft-tokens must be between 0 and 64, not {length}"):
        to_config({"speculative_config": {"num_speculative_tokens": length}})


def test_the_table_has_each_name_once_and_hides_none_of_ours():
    ours = {field.name.replace("_", "-"): field.name for field in dataclasses.fields(Config)}
    assert [name for name, count in Counter(NAMES).items() if count > 1] == []
    for row in TABLE:
        for name in row.names.split():
            assert name not in ours or (isinstance(row, Alias) and row.setting == ours[name]), name
            assert READER.find(name.replace("*", "x").replace("?", "x")).row == row, name


def test_the_manuals_examples_are_of_the_kind_that_it_says(capsys):
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    for title, kind in (
        ("Ours by another name", Alias),
        ("Always done, or never needed", Needless),
        ("Lacking", Lacking),
    ):
        examples = re.findall(r"`--(.*?)`", re.search(rf"\| {title} \|(.*?)\|", manual)[1])
        assert {type(READER.find(name).row) for name in examples} == {kind}
    assert read(re.search(r"\nradixserve serve (.*)\n", manual)[1]).values["context_length"] == 4096
    peer_flags.main([])
    printed = capsys.readouterr().out
    assert [name for name in NAMES if name not in printed] == []


FLAGS = [name if name.startswith("-") else f"--{name}" for name in NAMES]
WORDS = ["", "-", "--", "-1", "9" * 5000 + "k", "nan", "{}", "[1]", "=", ".", "--port=", "--tp.a", "--no-", "\0", "a/b"]


@pytest.mark.slow
@given(
    st.lists(st.sampled_from(FLAGS[:60]) | st.sampled_from([*FLAGS, "--config"]) | st.sampled_from(WORDS), max_size=4)
)
def test_any_line_is_read_or_refused(args):
    try:
        Config(**read_arguments(READER, args).values)
    except ConfigError as error:
        assert "\n" not in str(error)
