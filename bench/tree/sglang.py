"""SGLang's two trees, behind the three calls that the benchmark makes.

Its wheel is enough (`pip install --no-deps sglang`): the GPU and serving libraries that it imports on the way to its
trees are replaced by empty stand-ins where they are missing. No tree code touches them.
"""

import importlib
import importlib.machinery
import sys
from array import array
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

_PACKAGE = "sglang.srt.mem_cache"


class _StandInClass(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock()


class _StandIn(ModuleType):
    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        members = {"__init__": lambda *_, **__: None, "__get_pydantic_core_schema__": lambda *_: {"type": "any"}}
        return _StandInClass(name, (), members) if name[0].isupper() else MagicMock()


class _StandIns:
    """The finder of last resort, for import statements in SGLang's own files."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
            frame = frame.f_back
        if name.startswith("sglang") or not frame.f_globals.get("__name__", "").startswith("sglang."):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(_StandIns())


def _load(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


class SGLangTree:
    """Its allocator does nothing here, while ours really frees the slots."""

    def __init__(self, capacity: int, *, rust: bool) -> None:
        classic, self._params = _load("radix_cache"), _load("base_prefix_cache")
        self._key = classic.RadixKey
        allocator = SimpleNamespace(device=torch.device("cpu"), page_size=1, size=capacity)
        allocator.free = allocator.free_segment = lambda *_, **__: None
        allocator.storage = SimpleNamespace(
            **dict.fromkeys(("tree_sub_pool", "free_units", "free_token_rows"), allocator.free)
        )
        if rust:
            plan = _load("kv.plan")
            params = _load("cache_init_params").CacheInitParams(
                False,
                None,
                allocator,
                1,
                tree_slots=(plan.TreeSlot(component="FULL", family=plan.TREE_TOKEN),),
                tree_core_backend="rust",
            )
            self._cache = _load("unified_radix_cache").UnifiedRadixCache(params)
            assert "Rust" in type(self._cache.tree_core).__name__
        else:
            self._cache = classic.RadixCache.create_simulated(mock_allocator=allocator)

    def insert(self, tokens: Sequence[int]) -> None:
        key = self._key(array("q", tokens))
        self._cache.insert(self._params.InsertParams(key=key, value=torch.arange(len(tokens))))

    def matcher(self, tokens: Sequence[int]) -> Callable[[], int]:
        params, match = self._params.MatchPrefixParams(key=self._key(array("q", tokens))), self._cache.match_prefix
        return lambda: match(params).device_prefix_len

    def evictor(self, count: int) -> Callable[[], int]:
        params, evict = self._params.EvictParams(num_tokens=count), self._cache.evict
        return lambda: evict(params).num_tokens_evicted
