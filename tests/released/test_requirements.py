"""A module imports only what setup.py declares, and not what some other package happens to bring along."""

import ast
import re
import runpy
import sys
from functools import cache
from importlib.metadata import packages_distributions
from unittest import mock

import pytest

from tests.support.files import ROOT

OUR_OWN = {"ringspan", "ringspan_patches", "examples", "benchmarks", "tests", "gated_average"}
# Where a package need not be in install_requires, because these modules are loaded only on demand. The FlashAttention
# packages are in no import statement: plugin/ringspan/kernels looks for them by name.
ON_DEMAND = {
    "triton": "plugin/ringspan/kernels/",  # comes with torch on a GPU
    "deepspeed": ("patches/ringspan_patches/integrations/", "plugin/ringspan/cli/check/zero.py"),
    "trl": "patches/ringspan_patches/integrations/",
    "sentence_transformers": "patches/ringspan_patches/integrations/sentence_transformers.py",
    "matplotlib": "plugin/ringspan/cli/",
}
# Files at these paths run only inside a trainer's own environment, which has the trainer and what it depends on.
IN_A_TRAINER = {
    "axolotl": ("plugin/ringspan/axolotl.py", "tests/trainers/axolotl/"),
    "swift": (
        "patches/ringspan_patches/integrations/swift.py",
        "tests/trainers/swift/",
        "benchmarks/trainers/swift.py",
    ),
    "verl": ("patches/ringspan_patches/integrations/verl/", "tests/trainers/verl/"),
    "hydra": "tests/trainers/verl/",
}


def project_name(requirement):
    """As pip compares names: "PyYAML>=6" is pyyaml."""
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


@cache
def declared(*extras):
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    arguments = setup.call_args.kwargs
    optional = [requirement for extra in extras for requirement in arguments["extras_require"][extra]]
    return {project_name(requirement) for requirement in arguments["install_requires"] + optional}


@cache
def providers():
    return packages_distributions()


def third_party_imports(path):
    """Those inside functions too."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - OUR_OWN


@pytest.mark.parametrize(
    ("folder", "extras"),
    [
        ("plugin", []),
        ("patches", []),
        ("examples", ["examples", "trl", "diffusion"]),
        ("tests", ["dev"]),
        ("benchmarks", ["dev"]),
    ],
)
def test_every_import_is_declared(folder, extras):
    files = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py")]
    assert files
    undeclared = []
    for file in files:
        for module in third_party_imports(ROOT / file):
            if file.as_posix().startswith(IN_A_TRAINER.get(module, ())):
                continue
            on_demand = module in ON_DEMAND and file.as_posix().startswith(ON_DEMAND[module])
            allowed = declared("dev") if on_demand else declared(*extras)
            if allowed.isdisjoint(map(project_name, providers().get(module, [module]))):
                undeclared.append(f"{file} imports {module}")
    assert not undeclared
