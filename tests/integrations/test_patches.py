"""The list of patches: applying it, undoing it, its checks, and the docs' table of it."""

import inspect
import pkgutil
import re
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

import ringspan
from ringspan_patches import integrations
from ringspan_patches.integrations.axolotl.job import _PATCHES as AXOLOTL_PATCHES
from ringspan_patches.integrations.enable import PATCHES, undo
from ringspan_patches.integrations.patching import Patch, require
from ringspan_patches.integrations.request import require_the_libraries_in_use
from tests.support.files import ROOT
from tests.support.manual import section


def targets():
    """What each target's owner holds under its name, with TRL's own copies of one of them."""
    found = {}
    for target in [patch.target for patch in PATCHES if find_spec(patch.library)] + [
        "trl.trainer.dpo_trainer:add_fused_lm_head"
    ]:
        module, _, path = target.partition(":")
        owner, _, name = path.rpartition(".")
        found[target] = vars(pkgutil.resolve_name(f"{module}:{owner}")).get(name)
    return found


def check_applying_and_undoing(folder):
    originals = targets()
    for module in pkgutil.walk_packages(integrations.__path__, f"{integrations.__name__}."):
        if ".verl." not in module.name:  # verl has an environment of its own
            import_module(module.name)
    for _ in range(2):
        assert [name for name, now in targets().items() if now is not originals[name]] == []
        ringspan.enable()
        require(*(patch.library for patch in PATCHES))
        assert [name for name, now in targets().items() if now is originals[name]] == []
        undo()
    assert [name for name, now in targets().items() if now is not originals[name]] == []


def test_only_enable_patches_and_undo_restores_every_target(job):
    job(1, check_applying_and_undoing)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a module that has not been imported."""
    source = "class Base:\n    def size(self, unit): return 1\n\nclass Child(Base): pass\n"
    (tmp_path / "toy_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield "toy_library"
    sys.modules.pop("toy_library", None)


def double(plain, *args):
    return 2 * plain(*args)


def test_a_patch_waits_for_its_module_and_is_applied_once(library):
    patch = Patch(f"{library}:Child.size", double, "A test.", parameters=("unit",))
    patch.apply()
    patch.undo()
    patch.apply()
    assert library not in sys.modules
    child = import_module(library).Child
    assert child().size("m") == 2
    assert list(inspect.signature(child.size).parameters) == ["self", "unit"]
    patch.undo()
    assert "size" not in vars(child)  # it is inherited again


def test_an_undone_patch_stops_waiting(library):
    patch = Patch(f"{library}:Base.size", double, "A test.")
    patch.apply()
    patch.undo()
    assert import_module(library).Base().size("m") == 1


def test_overrides_are_patched_in_old_and_new_subclasses(library):
    module = import_module(library)

    def subclass():
        return type("Own", (module.Child,), {"size": lambda self, unit: 10})

    old, patch = subclass(), Patch(f"{library}:Base.size", double, "A test.", with_overrides=True)
    patch.apply()
    classes = module.Child, old, subclass()
    assert [each().size("m") for each in classes] == [2, 20, 20]
    patch.undo()
    assert [each().size("m") for each in (*classes, subclass())] == [1, 10, 10, 10]


@pytest.mark.parametrize(
    ("path", "check", "missing"),
    [
        ("Gone.print", {}, "Gone.print"),
        ("Accelerator.print", {"parameters": ("colour",)}, "Accelerator.print(colour)"),
        ("Accelerator.print", {"needs": ("Accelerator._gone",)}, "Accelerator._gone"),
    ],
)
def test_a_failed_check_is_reported_until_the_patch_is_undone(path, check, missing):
    import_module("accelerate")
    patch = Patch(f"accelerate:{path}", double, "A test.", **check)
    patch.apply()
    try:
        with pytest.raises(ringspan.UnsupportedError, match=re.escape(f"relies on {missing}, which accelerate")):
            require("accelerate")
        require("deepspeed")
    finally:
        patch.undo()
    require("accelerate")


def test_an_unsupported_trl_stops_only_its_own_trainers():
    from transformers import Trainer
    from trl import SFTTrainer

    patch = Patch("trl.trainer.utils:gone", double, "A test.")
    patch.apply()
    try:
        trainers = [object.__new__(Trainer)]
        require_the_libraries_in_use()
        trainers.append(object.__new__(type("Own", (SFTTrainer,), {})))
        with pytest.raises(ringspan.UnsupportedError, match="relies on gone, which trl"):
            require_the_libraries_in_use()
    finally:
        patch.undo()


def test_the_docs_list_the_private_names_of_the_patches():
    patches = [*PATCHES, *AXOLOTL_PATCHES]
    private = {patch.library: set() for patch in patches}
    for patch in patches:
        names = ".".join((patch.path, *patch.needs)).split(".")
        private[patch.library] |= {name for name in names if re.match("_[^_]", name)}
    private = {library.replace("_", "-"): names for library, names in private.items() if names}
    table = section("CONTRIBUTING.md", "### Private names in integrations")
    rows = re.findall(r"^\| ([\w-]+) \|( `.*? | )\|(.*)\|$", table, re.MULTILINE)
    listed = {library.lower(): set(re.findall(r"`(\w+)`", checked)) for library, checked, _ in rows if checked.strip()}
    assert listed == private
    source = "".join(path.read_text() for path in (ROOT / "patches/ringspan_patches/integrations").rglob("*.py"))
    assert all(name in source for *_, unchecked in rows for name in re.findall(r"`(\w+)`", unchecked))
