"""Each part of the package imports only what docs/architecture.md allows it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "pyro_sde"
ALLOWED = {
    "engine": set(),
    "core": {"engine"},
    "tables": {"core"},
    "models": {"core"},
    "inference": {"core", "engine"},
}
# TimeSeries.from_frame is a reader, and the package's own file only names what is public.
EXCEPTIONS = {("series.py", "tables")}


def part(name):
    head = [*name.split("."), ""][1]
    return head if head in [*ALLOWED, "workflow"] else "core"


def imports(file, package):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{home}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", ALLOWED)
def test_import_directions(name):
    package = "pyro_sde" if name == "core" else f"pyro_sde.{name}"
    files = set((PACKAGE.parent / package.replace(".", "/")).glob("*.py")) - {
        PACKAGE / "__init__.py"
    }
    found = {(file.name, x) for file in files for x in imports(file, package)}
    ours = {(file, part(x)) for file, x in found if x.split(".")[0] == "pyro_sde"}
    assert ours
    assert {(file, x) for file, x in ours if x not in {name, *ALLOWED[name]}} <= EXCEPTIONS
    if name == "engine":
        assert "pyro" not in {x.split(".")[0] for _, x in found}
