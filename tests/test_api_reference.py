"""docs/api.md has an entry for every public name. `make docs` fails on an entry for a name that does not exist."""

import ast
import re

import ringspan
from ringspan import training
from tests.released.test_surface import MODULES
from tests.support.files import ROOT


def read_exports(module):
    """`__all__`, from the source: these modules import trainers that may not be installed."""
    source = (ROOT / f"plugin/ringspan/{module}.py").read_text()
    return ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.DOTALL | re.MULTILINE)[1])


def test_every_public_name_has_an_entry():
    exports = {
        "ringspan": ringspan.__all__,
        "ringspan.training": training.__all__,
        "ringspan.kernels": ["register", "all_kernels"],
        **{f"ringspan.{name}": read_exports(name) for name in ("families", "lightning", "verl", "axolotl")},
        **{module: names.split() for module, names in MODULES.items()},
    }
    public = {f"{module}.{name}" for module, names in exports.items() for name in names if not name.startswith("_")}
    submodules = {"ringspan.options", *exports}
    entries = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    assert sorted(public - submodules - entries) == [], "Add a line `::: NAME` to docs/api.md for each of these."
