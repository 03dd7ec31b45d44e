"""Environments that hold the built wheel and only some packages, made in a second and without a network.

The packages are links into the suite's own environment: those named, and whatever they require.
"""

import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.files import ROOT, run_program


def build_wheel(folder):
    """From a copy of the working tree, because a build leaves files beside its source."""
    source = folder / "source"
    for name in "plugin", "patches":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    _pip("wheel", "--no-build-isolation", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("ringspan-*.whl")
    return wheel


class Install:
    """A virtual environment with the wheel and `requirements`, such as "ringspan[trl]", but none of those `without`."""

    def __init__(self, folder, wheel, *requirements, without=()):
        venv.create(folder, symlinks=True)
        self._bin, (self._packages,) = folder / "bin", folder.glob("lib/*/site-packages")
        _pip("--python", self._bin / "python", "install", "--no-compile", wheel)
        (self._ringspan,) = metadata.distributions(path=[str(self._packages)])
        self._seen = {(name, "") for name in without}  # each package with each of its extras
        for requirement in requirements:
            self._add(Requirement(requirement))

    def run(self, program, *arguments, cwd, **variables):
        """The exit code and output of one of its programs, which sees nothing of the checkout."""
        return run_program(self._bin / program, *arguments, cwd=cwd, env=without_the_checkout() | variables)

    def _add(self, requirement):
        name = canonicalize_name(requirement.name)
        package = self._ringspan if name == "ringspan" else metadata.distribution(name)
        for extra in "", *requirement.extras:
            if (name, extra) in self._seen:
                continue
            self._seen.add((name, extra))
            if name != "ringspan":
                self._link(package)
            for needed in map(Requirement, package.requires or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    self._add(needed)

    def _link(self, package):
        home = Path(package.locate_file(""))
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (link := self._packages / top).exists():  # several may share a namespace package
                link.symlink_to(home / top)


def _pip(*arguments):
    flags = "--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check", "--quiet"
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *flags], env=without_the_checkout(), check=True)


def without_the_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
