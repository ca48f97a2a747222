"""The library's imports follow docs/architecture.md."""

import ast
import graphlib
import importlib.util
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import ROOT

import adk_longrun

PACKAGE = ROOT / "src/adk_longrun"
MODULES = sorted(PACKAGE.rglob("*.py"))
#: Anything else is an edge.
LAYERS = [
    "_core",
    "_store",
    "_execution",
    "_engine",
    "_adk",
    "_delivery",
    "_tools",
    "_agent",
    "_harness",
]


def level(name):
    layer = name.split(".")[1] if "." in name else ""
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def imports(path):
    """The full name of everything that a module imports."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_down(path):
    mine = level(".".join(path.relative_to(PACKAGE.parent).parts))
    used = set(imports(path))
    assert [name for name in used if name.startswith("adk_longrun") and level(name) > mine] == []
    outside = {name.split(".")[0] for name in used}
    assert ("dbos" in outside) == (path.name == "dbos_queue.py")
    assert "google" not in outside or mine >= LAYERS.index("_adk")
    assert not outside & {"sqlalchemy", "psycopg", "sqlite3"} or "_store" in path.parts
    assert "airportsdata" not in outside


def test_only_one_folder_imports_adks_private_modules_or_spells_its_requests():
    """Ruff's SLF rules keep private attributes there too."""
    for path in (each for each in MODULES if "_adk" not in each.parts):
        assert not [name for name in imports(path) if name.startswith("google") and "._" in name]
        assert '"adk_request_' not in path.read_text(), path


def test_no_files_import_each_other_in_a_circle():
    """Imports for type checking count too. Only the package's own front door imports lazily."""

    def name_of(path):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    names = {name_of(path) for path in MODULES}
    graph = {
        name_of(path): {
            name if name in names else name.rpartition(".")[0] for name in imports(path)
        }
        & names - {name_of(path), "adk_longrun"}
        for path in MODULES
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == names


def test_every_export_is_found_on_first_use_and_a_typo_is_not():
    names = adk_longrun.__all__
    assert [getattr(adk_longrun, name).__name__ for name in names] == names
    assert set(names) <= set(dir(adk_longrun))
    assert not hasattr(adk_longrun, "JobsAgent")


def test_threads_take_turns_to_import_exports(monkeypatch):
    inside, counts = [], []

    def load(module, package):
        inside.append(module)
        time.sleep(0.05)
        counts.append(len(inside))
        inside.remove(module)
        return sys.modules[package + module]

    names = [adk_longrun.JobAgent.__name__, adk_longrun.JobTools.__name__]
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(importlib, "import_module", load)
        list(pool.map(adk_longrun.__getattr__, names))
    assert counts == [1, 1]


def test_an_export_that_fails_to_load_says_why(monkeypatch):
    monkeypatch.delitem(vars(adk_longrun), "JobAgent", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", lambda *_: sys.moved_in_adk)
        with pytest.raises(ImportError, match="moved_in_adk"):
            from adk_longrun import JobAgent  # noqa: F401


def test_an_operator_does_not_wait_for_adk_to_load(processes):
    script = """
import asyncio, sys, adk_longrun._cli
print(asyncio.run(adk_longrun.Jobs().list()), "google.adk" in sys.modules)
"""
    assert "[] False" in processes.run(sys.executable, "-c", script, cold=True)
