"""What users may rely on. Add to public_surface.txt when the product grows; a line that has to change is a break.

REFRESH_SURFACE=1 rewrites the file.
"""

import dataclasses
import inspect
import os
from importlib import import_module
from pathlib import Path

from runtime.config import Config
from runtime.http.app import create_app
from runtime.http.tenants import Tenants
from tests.support.engine import running
from tests.support.fake_runner import FakeRunner

PINNED = Path(__file__).with_name("public_surface.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe(name, value):
    if not inspect.isclass(value):
        return [name + signature(value)]
    if issubclass(value, Exception):
        return [f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"]
    members = [(key, member) for key, member in vars(value).items() if not key.startswith("_")]
    return [name + signature(value)] + [
        f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}" for key, member in sorted(members)
    ]


def test_names_flags_and_routes_are_as_pinned(tiny_model):
    lines = []
    for package in map(import_module, ["radix", "runtime", "runtime.client"]):
        for name in package.__all__:
            lines += describe(f"{package.__name__}.{name}", getattr(package, name))
    lines += sorted(f"--{field.name.replace('_', '-')} {field.default}" for field in dataclasses.fields(Config))
    with running(tiny_model, FakeRunner()) as server:
        routes = create_app(server.service, Tenants(server.service.config)).routes
        lines += sorted(f"{route.path} {' '.join(route.endpoint._methods)}".strip() for route in routes)
    if os.environ.get("REFRESH_SURFACE"):
        PINNED.write_text("\n".join(lines) + "\n")
    assert lines == PINNED.read_text().splitlines()
