"""Has real agents read a file through a tool, and checks that each one's second request hits all of its first.

    python -m bench.agents --codex BIN/codex --claude BIN/claude --openai-agents VENV/bin/python

The agents call their makers by default, so the server and they run together with only loopback, an empty environment
and an empty home. They may only read, and their sandboxes and permission checks stay on.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from bench.serving.servers import keep_to_loopback, serving
from runtime.model.config import resolve

_ROOT = Path(__file__).parent.parent
_COMPILED_KERNELS = os.environ.get("NUMBA_CACHE_DIR") or str(Path.home() / ".cache")
_TIMEOUT_S = 1800
_NOTE = "The launch is on Thursday, from pad 39."
_INSTRUCTIONS = "You are a coding agent. Use the tools to answer."

# Most of these settings shorten the prompt, from over 9,000 tokens to under 800.
_CODEX_CONFIG = """
model = "local"
model_provider = "radixserve"
model_context_window = 8192
model_instructions_file = "instructions.md"
include_environment_context = false
include_permissions_instructions = false
skills.include_instructions = false
tools.experimental_request_user_input.enabled = false
agents.enabled = false
web_search = "disabled"
features = {{ apps = false, goals = false, plugins = false, view_image = false }}
analytics.enabled = false
feedback.enabled = false
check_for_update_on_startup = false

[model_providers.radixserve]
name = "radixserve"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "RADIXSERVE_API_KEY"
"""

_OPENAI_AGENTS_PROGRAM = '''
import sys
from pathlib import Path

from agents import Agent, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

@function_tool
def read_note(name: str) -> str:
    """Read a note."""
    text = Path("note.txt").read_text() if name == "note.txt" else "There is only note.txt."
    print(text, flush=True)
    return text

url, instructions, task = sys.argv[1:]
model = OpenAIResponsesModel("local", AsyncOpenAI(base_url=url, api_key="dummy", timeout=None))
Runner.run_sync(Agent(name="reader", instructions=instructions, model=model, tools=[read_note]), task, max_turns=2)
'''


@dataclass(frozen=True)
class Options:
    codex: Path | None = None
    """Codex's program, from `npm install @openai/codex`."""
    claude: Path | None = None
    """Claude Code's program, from `npm install @anthropic-ai/claude-code`."""
    openai_agents: Path | None = None
    """A Python that has `pip install openai-agents`."""
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    """It must be able to call a tool."""
    quantization: str | None = "int8"


class Launch(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


class RoundTrip(NamedTuple):
    requests: list[dict[str, Any]]  # lines of the server's request log
    output: str  # all that the agent printed, which includes its tools' results


def codex(url: str, home: Path) -> Launch:
    settings = home / ".codex"
    settings.mkdir()
    (settings / "config.toml").write_text(_CODEX_CONFIG.format(url=url))
    (settings / "instructions.md").write_text(_INSTRUCTIONS)
    task = "Call exec_command with cmd 'cat note.txt' and tty false. Then tell me when the launch is."
    arguments = ["exec", "--strict-config", "--sandbox", "read-only", "--skip-git-repo-check", "--json", task]
    return Launch(arguments, {"RADIXSERVE_API_KEY": "dummy"})


def claude_code(url: str, home: Path) -> Launch:
    task = "Call Read with file_path 'note.txt'. Then tell me when the launch is."
    arguments = ["--bare", "--model", "local", "--tools", "Read", "--system-prompt", _INSTRUCTIONS]
    arguments += ["--max-turns", "2", "--output-format", "stream-json", "--verbose", "-p", task]
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "256",
    }
    return Launch(arguments, variables)


def openai_agents(url: str, home: Path) -> Launch:
    task = "Read note.txt. When is the launch?"
    arguments = ["-c", _OPENAI_AGENTS_PROGRAM, f"{url}/v1", _INSTRUCTIONS, task]
    return Launch(arguments, {"OPENAI_AGENTS_DISABLE_TRACING": "1"})


def requests_since(request_log: Path, start: float) -> list[dict[str, Any]]:
    *whole_lines, _ = request_log.read_text().split("\n")
    return [request for request in map(json.loads, whole_lines) if request["time"] >= start]


def run_agent(program: Path, prepare: Callable[[str, Path], Launch], url: str, request_log: Path) -> RoundTrip:
    """Ends the agent after its second request, because a small model may repeat its call for ever."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+", errors="replace") as output:
        folder = Path(home, "work")
        folder.mkdir()
        (folder / "note.txt").write_text(_NOTE + "\n")
        arguments, variables = prepare(url, Path(home))
        environment = {"HOME": home, "PATH": os.environ["PATH"], **variables}
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        start = time.time()
        with subprocess.Popen([program, *arguments], env=environment, cwd=folder, **streams) as process:
            is_over = False
            while not is_over and len(requests_since(request_log, start)) < 2:
                is_over = process.poll() is not None or time.time() - start > _TIMEOUT_S
                time.sleep(1)  # also after the end, since the log is written a little after the reply
            process.terminate()
        output.seek(0)
        return RoundTrip(requests_since(request_log, start), output.read())


def fault(trip: RoundTrip) -> str | None:
    if len(trip.requests) < 2:
        return "there was no second request: the agent failed, or the model called no tool"
    first, second = trip.requests[:2]
    # The last token of a reply is never fed to the model, so it has no KV.
    computed_tokens = first["prompt_tokens"] + first["output_tokens"] - 1
    if (cached_tokens := second.get("cached_tokens", 0)) < computed_tokens:
        return f"the second request hit {cached_tokens} of the first one's {computed_tokens} tokens"
    if _NOTE not in trip.output:
        return "the tool did not read the file"
    return None


def table_row(name: str, trip: RoundTrip) -> str:
    first, second = trip.requests[:2]
    counts = first["prompt_tokens"], first["output_tokens"], second["prompt_tokens"], second.get("cached_tokens", 0)
    return f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |"


def check(options: Options, model: str) -> None:
    agents = [
        ("Codex", options.codex, codex),
        ("Claude Code", options.claude, claude_code),
        ("openai-agents", options.openai_agents, openai_agents),
    ]
    faults = []
    with tempfile.TemporaryDirectory() as home:
        request_log = Path(home, "requests.jsonl")
        request_log.touch()
        command = [sys.executable, "-P", "-m", "runtime", "--model", model, "--request-log", str(request_log)]
        command += ["--override-generation-config", '{"temperature": 0}']
        command += ["--quantization", options.quantization] if options.quantization else []
        sources = {"PYTHONPATH": f"{_ROOT}:{_ROOT / 'kernels'}", "NUMBA_CACHE_DIR": _COMPILED_KERNELS}
        with serving(command, {"HOME": home, "HF_HUB_OFFLINE": "1", **sources}) as server:
            print("| Agent | Turn 1: prompt | Turn 1: output | Turn 2: prompt | Turn 2: cached |")
            print("|---|--:|--:|--:|--:|", flush=True)
            for name, program, prepare in agents:
                if program is None:
                    continue
                trip = run_agent(program.absolute(), prepare, server.url, request_log)
                if len(trip.requests) >= 2:
                    print(table_row(name, trip), flush=True)
                if problem := fault(trip):
                    faults.append(f"{name}: {problem}. The end of its output:\n{trip.output[-2000:]}")
    if faults:
        raise SystemExit("\n".join(faults))
    print("Each agent read the file, and its second request hit all of its first.")


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    programs = [program for program in (options.codex, options.claude, options.openai_agents) if program]
    if not programs:
        raise SystemExit("name at least one agent, with --codex, --claude or --openai-agents")
    for program in programs:
        if not shutil.which(program.absolute()):
            raise SystemExit(f"{program} is not a program; give the path of its file")
    model = str(resolve(options.model).absolute())  # while the hub can be reached
    keep_to_loopback([sys.executable, "-m", "bench.agents", *sys.argv[1:], "--model", model])
    check(options, model)


if __name__ == "__main__":
    main()
