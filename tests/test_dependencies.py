import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def normalize_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def iterate_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("directories", "extras"), [(["cotbox_clinic", "migrations", "schemas"], []), (["tests", "benchmarks"], ["test"])]
)
def test_each_imported_package_is_declared(directories, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = (requirement for extra in extras for requirement in project["optional-dependencies"][extra])
    declared = set(map(normalize_name, [*project["dependencies"], *optional]))
    paths = [path for name in directories for path in (ROOT / name).rglob("*.py") if "node_modules" not in path.parts]
    own_modules = {"cotbox_clinic", *directories, *(path.stem for path in ROOT.glob("benchmarks/*.py"))}
    modules = {module for path in paths for module in iterate_imported_modules(path)}
    distributions = packages_distributions()
    undeclared = [
        module
        for module in modules - own_modules - sys.stdlib_module_names
        if declared.isdisjoint(map(normalize_name, distributions.get(module, [])))
    ]
    assert undeclared == []
