"""Runs the notebooks. With REFRESH_NOTEBOOKS=1 (`make notebooks`) it also saves their new outputs."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

# What the prose around the cells relies on.
CLAIMS = {
    "1-tree": [
        *["hit: 22 of 31 tokens", "└─ by the  ", "more nodes", "door' hits 0", "sun' hits 12", "door.' hits 22"],
        *["45 in 2 checkpoints", "up' hits 12", "up' hits 0", "rug' hits 19"],
    ],
    "2-model": [
        *["0 of 297 tokens reused", "289 of 297 tokens reused", '"system_changed"', "last message: null"],
        *["204 of 214 tokens reused, pictures encoded so far: 1", "3 of 214 tokens reused, pictures encoded so far: 2"],
    ],
    "3-contract": ["written 224", "(expired)", "(system_changed)", "globex: read 80, written 0"],
    "4-capacity": ["--max-total-tokens 181000", "tokens) give 95% of the possible hits"],
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text(notebook):
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs(notebook))


def pictures(notebook):
    return [kind for output in outputs(notebook) for kind in output.get("data", {}) if kind.startswith("image/")]


def execute(path, folder):
    # With no folders to search, "python3" is the kernel of this interpreter.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(nbformat.read(path, 4), km=kernel, record_timing=False, coalesce_streams=True)
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    return client.execute(cwd=folder, env=environment, cleanup_kc=True)


def case(path):
    needs_model = re.search(r"Engine\(|-m.+runtime", path.read_text("utf-8"))
    return pytest.param(path, id=path.stem, marks=[pytest.mark.real_model] if needs_model else [])


@pytest.mark.parametrize("path", [case(path) for path in NOTEBOOKS])
def test_a_notebook_runs_in_an_empty_folder_and_draws_its_pictures(path, tmp_path):
    notebook = execute(path, tmp_path)
    if os.environ.get("REFRESH_NOTEBOOKS"):
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)
    assert pictures(notebook) == pictures(nbformat.read(path, 4)) != []
    assert [claim for claim in CLAIMS[path.stem] if claim not in text(notebook)] == []
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_run_in_order_small_and_free_of_local_paths(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 200_000
    assert not re.search(r"/(home|root|tmp|Users)/|\r|site-packages", text(notebook))
