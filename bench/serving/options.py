"""The benchmark's flags, and what can be refused before anything runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bench.serving.llama_cpp import tool_for
from bench.serving.rows import ROWS
from bench.serving.servers import without_network
from runtime.config import DEFAULT_MODEL

_NAMES = (*ROWS, "first-token", "start")


@dataclass(frozen=True)
class Options:
    """Measure serving on the CPU, beside the peers and the release that are given. See docs/performance.md."""

    model: str = DEFAULT_MODEL
    """A Hugging Face model name, a folder, or a GGUF file, which the peers then read too."""
    gguf: Path | None = None
    """The same model for the peers, with 16-bit weights, if --model is no GGUF file."""
    llama_cpp: Path | None = None
    """The folder of llama-bench, llama-batched-bench and llama-server."""
    openvino: Path | None = None
    """The Python of a virtual environment that has openvino-genai."""
    released: Path | None = None
    """Another checkout of radixserve, such as the last release, to measure in the same run."""
    rows: tuple[str, ...] = _NAMES
    """What to measure."""
    sides: tuple[Literal["radixserve", "released", "llama.cpp", "OpenVINO"], ...] = ()
    """Measure only these. Default: all that are given."""
    flags_from: Path | None = None
    """Give the peers the flags that were their best in this earlier --json file, and search only in other rows."""
    llama_flags: str | None = None
    """Give llama.cpp these flags in every row: --llama-flags='-fa on'"""
    openvino_flags: str | None = None
    """Give OpenVINO these settings in every row: --openvino-flags='KV_CACHE_PRECISION=f16 at_once=3'"""
    repeats: int = 3
    """Runs of each side for each row."""
    chat_repeats: int = 1
    """The same for the chats, which take minutes."""
    trials: int | None = None
    """Timings in one run, of which the median counts. Default: 1 to 5, by row."""
    threads: int | None = None
    """For every side. Default: the physical cores that this process may use."""
    json: Path | None = None
    """Write the results here after each row, with every run."""
    update: bool = False
    """Keep what the --json file holds, but for the rows and sides that are measured now."""
    chart: Path | None = None
    """Draw the table into this SVG or PNG file."""

    @property
    def own_gguf(self) -> Path | None:
        return Path(self.model).expanduser().absolute() if self.model.endswith(".gguf") else None

    @property
    def peers_gguf(self) -> Path | None:
        return self.gguf or self.own_gguf

    def check(self) -> None:
        if unknown := set(self.rows) - set(_NAMES):
            raise SystemExit(f"there is no row {', '.join(sorted(unknown))}; choose from {', '.join(_NAMES)}")
        counts = self.repeats, self.chat_repeats, self.trials, self.threads
        if any(count is not None and count < 1 for count in counts):
            raise SystemExit("--repeats, --chat-repeats, --trials and --threads must be at least 1")
        if self.released and not (self.released / "runtime" / "__init__.py").is_file():
            raise SystemExit(f"{self.released} has no runtime package; give --released the root of a checkout")
        self._check_needs()
        files = [self.peers_gguf, self.openvino, self.flags_from]
        if self.llama_cpp:
            tools = {"llama-server"} | {tool_for(row) for name, row in ROWS.items() if name in self.rows}
            files += [self.llama_cpp / tool for tool in sorted(tools)]
        missing = [path for path in files if path and not path.is_file()]
        missing += [path.parent for path in (self.json, self.chart) if path and not path.parent.is_dir()]
        if missing:
            raise SystemExit(f"not found: {', '.join(map(str, missing))}")
        if self.openvino:
            without_network()

    def _check_needs(self) -> None:
        has_peer = self.llama_cpp or self.openvino
        needs = (
            (has_peer, self.peers_gguf, "a peer needs --gguf, or a GGUF file as --model"),
            (self.gguf, has_peer, "--gguf needs --llama-cpp or --openvino"),
            (self.llama_flags is not None, self.llama_cpp, "--llama-flags needs --llama-cpp"),
            (self.openvino_flags is not None, self.openvino, "--openvino-flags needs --openvino"),
            ("llama.cpp" in self.sides, self.llama_cpp, "--sides llama.cpp needs --llama-cpp"),
            ("OpenVINO" in self.sides, self.openvino, "--sides OpenVINO needs --openvino"),
            ("released" in self.sides, self.released, "--sides released needs --released"),
            (self.update, self.json, "--update needs --json"),
        )
        for given, needed, message in needs:
            if given and not needed:
                raise SystemExit(message)
