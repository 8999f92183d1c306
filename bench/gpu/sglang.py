"""Takes SGLang's Triton kernels out of its wheel, and imports them without the rest of it.

    pip download --no-deps sglang==1.0.1
    python -m bench.gpu.sglang sglang-1.0.1-*.whl FOLDER
    python -m bench.gpu --sglang FOLDER

The folder gets under 1 MiB, unchanged. SGLang's other modules need packages and compiled libraries that a machine with
only torch and Triton lacks. The kernels ask them a few questions about the machine, which `_answers` answers.
"""

import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from zipfile import ZipFile, is_zipfile

VERSION = "1.0.1"
MOE_CONFIGS = "srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config"

_FLA = "chunk chunk_delta_h chunk_fwd chunk_o cumsum fused_recurrent index l2norm op utils wy_fast"
_MODULES = (
    *(f"kernels.ops.attention.{name}" for name in ("decode_attention", "extend_attention", "metadata", "score_mod")),
    *(f"kernels.ops.attention.fla.{name}" for name in _FLA.split()),
    *(f"kernels.arch.{name}" for name in ("__init__", "_cuda", "base")),
    "_logging_once",
    "kernels.numerics",
    "kernels.spec",
    "kernels.ops.moe.fused_moe_triton_kernels",
    "kernels.ops.quantization.fp8_utils",
    "kernels.ops.quantization.gptq_triton",
    "srt.environ",
    MOE_CONFIGS,
)
_FILES = [f"sglang/{name.replace('.', '/')}.py" for name in _MODULES]
_TUNED_TILES = "sglang/srt/layers/moe/moe_runner/triton_utils/configs/*/E=128,N=7*NVIDIA*.json"


def extract(wheel: Path, folder: Path) -> None:
    if not is_zipfile(wheel):
        raise SystemExit(f"{wheel} is no wheel; get one with `pip download --no-deps sglang=={VERSION}`")
    with ZipFile(wheel) as archive:
        names = archive.namelist()
        if missing := [name for name in _FILES if name not in names]:
            raise SystemExit(f"{wheel} has no {missing[0]}; this benchmark knows SGLang {VERSION}")
        others = [name for name in names if fnmatch(name, _TUNED_TILES) or fnmatch(name, "*.dist-info/*LICENSE")]
        archive.extractall(folder, _FILES + others)


def as_folder(path: Path, scratch: Path) -> Path:
    """`path` is the wheel, or a folder that `extract` has filled."""
    if not path.is_dir():
        extract(path, scratch)
        return scratch
    if not all((path / name).is_file() for name in _FILES):
        raise SystemExit(f"{path} lacks SGLang's kernels; fill it with `python -m bench.gpu.sglang WHEEL {path}`")
    return path


def load(folder: Path, name: str) -> Any:
    """The module `sglang.NAME`."""
    _install(folder)
    return import_module(f"sglang.{name}")


@cache
def _install(folder: Path) -> None:
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would keep what it has tuned while warm-ups shared the card
    sys.meta_path.insert(0, _Finder(folder))
    import_module("sglang._logging_once").install_logging_once()  # as its package does when it is imported


class _Finder(MetaPathFinder, Loader):
    """Finds the modules that were extracted. Any other is empty, but for `_answers`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "sglang":
            return None
        stem = name.replace(".", "/")
        for file in f"{stem}.py", f"{stem}/__init__.py":
            if file in _FILES:
                return spec_from_file_location(name, self._folder / file)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)

            def missing(*arguments: object, **keywords: object) -> None:
                raise NotImplementedError(f"SGLang calls {module.__name__}.{name}, which was not carried along")

            return _answers().get(name, missing)

        vars(module)["__getattr__"] = look_up


@cache
def _answers() -> dict[str, Any]:
    """What SGLang's own helpers would say on this machine, in a server with default flags."""
    import torch

    card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    is_hopper_or_later = card is not None and card.major >= 9
    results = {
        "is_cuda": card is not None,
        "is_arch_support_pdl": is_hopper_or_later,
        "is_sm90_supported": card is not None and card.major == 9,
        "get_device_name": card.name if card else "none",
        "get_device_core_count": card.multi_processor_count if card else 1,
        "get_moe_padding_size": 0,
        "get_exec": SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False)),
        **dict.fromkeys(["get_config", "get_down_config", "get_config_lookup"]),
        **dict.fromkeys(["is_hip", "is_xpu", "use_gfx115_kernels", "is_batch_invariant_mode_enabled"], False),
        **dict.fromkeys(["is_gfx95_supported", "is_gfx1250_supported", "is_hip_runtime", "is_musa_runtime"], False),
    }
    functions = {name: lambda *_, result=result: result for name, result in results.items()}
    return functions | {"torch_release": tuple(map(int, torch.__version__.split(".")[:2]))}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit("usage: python -m bench.gpu.sglang WHEEL FOLDER")
    extract(Path(sys.argv[1]), Path(sys.argv[2]))
