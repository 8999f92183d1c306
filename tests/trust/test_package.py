"""What is shipped: every file of the packages and nothing else, with no way to run code from data."""

import re
import subprocess
import sys
import zipfile

from tests.support.server import ROOT

PACKAGES = [ROOT / "radix", ROOT / "runtime", ROOT / "kernels" / "radix_kernels"]


def test_the_wheel_holds_the_packages_and_runs_from_anywhere(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {path.relative_to(each.parent).as_posix() for each in PACKAGES for path in each.rglob("*.py")}
    page = {path.relative_to(ROOT).as_posix() for path in (ROOT / "runtime/http/dashboard/static").iterdir()}
    assert shipped - sources == {*page, *(f"{each.name}/py.typed" for each in PACKAGES)}
    assert sources <= shipped

    code = "import sys, radix, runtime; print(radix.__file__, runtime.__file__); assert 'torch' not in sys.modules"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert found.count(str(tmp_path)) == 2


def test_no_source_unpickles_or_evaluates():
    unsafe = re.compile(
        r"import (cloud)?pickle|from (cloud)?pickle|import marshal|torch\.load|allow_pickle"
        r"|trust_remote_code(?!=False)|(?<![.\w])(eval|exec)\(|_object_list|gather_object|_pyobj|shell=True"
    )
    assert [path for each in PACKAGES for path in each.rglob("*.py") if unsafe.search(path.read_text("utf-8"))] == []
