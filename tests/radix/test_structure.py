"""Rules about the source of `radix` that the import linter cannot state."""

import ast
import inspect
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from radix.tree.nodes import Node
from tests.support.simulation import simulate

ROOT = Path(__file__).parents[2]
WRITERS = {"radix/tree/index.py", "radix/tree/shape.py"}
CHANGING_METHODS = {"add", "clear", "discard", "pop", "popitem", "remove", "setdefault", "update"}


@pytest.fixture(scope="module")
def sources():
    """The syntax tree of each file of the product and of its benchmarks, by path."""
    paths = [path for package in ("radix", "runtime", "bench") for path in (ROOT / package).rglob("*.py")]
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


def imports_within_radix(*, with_type_only):
    graph = grimp.build_graph("radix", exclude_type_checking_imports=not with_type_only, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_modules_import_each_other_in_a_circle():
    imports = imports_within_radix(with_type_only=True)
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, which names the circle
    assert order.index("radix.tree.nodes") < order.index("radix.cache")


def test_no_import_hides_from_the_linter_by_being_only_for_types():
    assert imports_within_radix(with_type_only=True) == imports_within_radix(with_type_only=False)


def is_own_attribute(syntax):
    return isinstance(syntax, ast.Attribute) and getattr(syntax.value, "id", None) == "self"


def is_attribute_of_another(syntax):
    return isinstance(syntax, ast.Attribute) and not is_own_attribute(syntax)


def changed_attributes(tree):
    """Each `x.name` that is assigned or deleted, or whose dict or set is changed."""
    for syntax in ast.walk(tree):
        is_target = isinstance(getattr(syntax, "ctx", None), ast.Store | ast.Del)
        changes_an_item = isinstance(syntax, ast.Subscript) and is_target
        is_changing_method = isinstance(syntax, ast.Attribute) and syntax.attr in CHANGING_METHODS
        if isinstance(syntax, ast.Attribute) and is_target:
            yield syntax
        elif changes_an_item or is_changing_method:
            yield syntax.value


def imports_the_tree(tree):
    modules = [syntax.module for syntax in ast.walk(tree) if isinstance(syntax, ast.ImportFrom)]
    return any(module.startswith("radix.tree") for module in modules)


@pytest.mark.slow
def test_two_modules_alone_have_code_that_changes_a_node(sources):
    writers = set()
    for path, tree in sources.items():
        if path.startswith("radix/") or imports_the_tree(tree):
            changed = filter(is_attribute_of_another, changed_attributes(tree))
            if any(syntax.attr in Node.__slots__ for syntax in changed):
                writers.add(path)
    assert writers == WRITERS


def test_two_modules_alone_change_a_node_in_the_simulation(monkeypatch):
    """This also sees code that gets hold of a node without importing the tree."""
    writers = set()

    def note_the_writer(node, name, value):
        code = inspect.currentframe().f_back.f_code
        if code is not Node.__init__.__code__:
            writers.add(code.co_filename)
        object.__setattr__(node, name, value)

    monkeypatch.setattr(Node, "__setattr__", note_the_writer)
    for seed in range(8):
        simulate(seed, 500)
    assert {Path(writer).resolve() for writer in writers} == {(ROOT / writer).resolve() for writer in WRITERS}


def private_names_defined_in(tree):
    """The private methods of a file's classes, and the private attributes that it assigns."""
    names = set()
    for syntax in ast.walk(tree):
        if isinstance(syntax, ast.FunctionDef):
            names.add(syntax.name)
        elif isinstance(getattr(syntax, "ctx", None), ast.Store) and is_own_attribute(syntax):
            names.add(syntax.attr)
    return {name for name in names if name.startswith("_") and not name.endswith("_")}


def test_no_file_reaches_for_a_private_attribute_of_another_in_radix(sources):
    private = {path: private_names_defined_in(tree) for path, tree in sources.items()}
    private_to_radix = set().union(*(names for path, names in private.items() if path.startswith("radix/")))
    assert "_sequences" in private_to_radix
    reaches = [
        f"{path}:{syntax.lineno} {syntax.attr}"
        for path, tree in sources.items()
        for syntax in filter(is_attribute_of_another, ast.walk(tree))
        if syntax.attr in private_to_radix - private[path]
    ]
    assert not reaches


def test_the_runtime_uses_the_cache_through_its_methods(sources):
    """The index, the leases and the budget are shared among the parts of `radix`, and are for nobody else."""
    inner_parts = ("cache.index", "contract.leases", "contract.budget")
    reaches = [
        f"{path}:{syntax.lineno}"
        for path, tree in sources.items()
        for syntax in ast.walk(tree)
        if not path.startswith("radix/") and isinstance(syntax, ast.Attribute)
        if syntax.attr in ("index", "leases", "budget") and ast.unparse(syntax).endswith(inner_parts)
    ]
    assert not reaches
