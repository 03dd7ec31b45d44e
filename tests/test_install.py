"""The package as others get it: from a wheel, and with only the packages that each path declares."""

import ast
import inspect
import json
import re
import shutil
import sys
import zipfile
from functools import cache
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
from packaging.specifiers import SpecifierSet
from safetensors.torch import load_file
from transformers import TrainingArguments

import ringspan
from ringspan.cli.check.parts import PARTS
from ringspan_patches.integrations import patching
from tests.pretraining.runs import CONFIG, small_run
from tests.support.breadth import slow
from tests.support.files import ROOT, TEXTS, free_port, run_program, run_python, save_tiny_model
from tests.support.installs import Install, build_wheel, without_the_checkout
from tests.support.manual import MODEL, TUTORIAL, blocks, command

GPU_IMAGE = "torch", "transformers", "accelerate", "peft", "wrapt", "pyyaml", "triton", "pytest"
NOT_ON_THE_GPU_IMAGE = "kernels", "pydantic", "datasets", "webencodings", "deepspeed", "trl"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """`installed("ringspan[trl]")` is an environment with that and nothing else."""
    wheel = build_wheel(tmp_path_factory.mktemp("wheel"))
    return cache(lambda *wanted, **unwanted: Install(tmp_path_factory.mktemp("env"), wheel, *wanted, **unwanted))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


def succeed(install, folder, *command):
    code, output = install.run(*command, cwd=folder)
    assert code == 0, output
    return output


def launcher():
    """`accelerate launch`, whose own program belongs to the suite's environment."""
    return "python", "-m", "accelerate.commands.launch", "--main_process_port", free_port()


def test_the_ring_and_the_training_tools_need_only_torch():
    names = "ringspan.ring_attention, ringspan.init_mesh, ringspan.training.checkpoints, ringspan.training.PackedStream"
    heavy = "{'transformers', 'deepspeed', 'accelerate', 'ringspan_patches'}"
    code, output = run_python("-c", f"import ringspan, sys; {names}; assert not {heavy} & set(sys.modules)")
    assert code == 0, output


@pytest.mark.parametrize("package", [ringspan, ringspan.training])
def test_type_checkers_see_the_names_that_load_lazily(package):
    (typed,) = (node.body for node in ast.parse(inspect.getsource(package)).body if isinstance(node, ast.If))
    origins = {alias.asname: line.module for line in typed for alias in line.names}
    assert set(package.__all__) <= origins.keys() <= set(dir(package))
    for name, module in origins.items():
        assert getattr(package, name) is getattr(import_module(module), name)
    assert not hasattr(package, "misspelt")


def test_the_wheel_has_the_packages_version(installed, tmp_path):
    script = "from importlib.metadata import version; print(version('ringspan'))"
    assert succeed(installed("ringspan"), tmp_path, "python", "-c", script).strip() == ringspan.__version__


def test_errors_quote_the_declared_or_tested_versions():
    pins = "".join(path.read_text() for path in ROOT.glob("tests/trainers/*/requirements.txt"))
    for library, versions in patching._SUPPORTED.items():
        if f'"{library}{versions}"' not in (ROOT / "setup.py").read_text():  # a trainer that no extra installs
            (tested,) = re.findall(f"^{library}==(.*)", pins, re.MULTILINE) or [version(library)]
            assert tested in SpecifierSet(versions), library


def test_the_tutorial_runs_without_extras(installed, model, tmp_path):
    plain = installed("ringspan")
    train, check, enable = (code.replace(MODEL, str(model)) for code in blocks("python", [TUTORIAL]))
    train = train.replace("8192", "2048")  # as the tutorial says for a CPU
    if not hasattr(TrainingArguments, "activation_checkpointing"):
        train = train.replace("activation_checkpointing=", "gradient_checkpointing=")
    (tmp_path / "corpus.txt").write_text("".join(TEXTS)[:10_000], encoding="utf-8")
    (tmp_path / "train.py").write_text(train)
    (tmp_path / "check.py").write_text(check)
    assert "exact" in succeed(plain, tmp_path, "python", "check.py")

    succeed(plain, tmp_path, "ringspan", "plan", model, *command(f"ringspan plan {MODEL}", TUTORIAL))
    assert blocks("yaml", [TUTORIAL])[0] in (tmp_path / "ring.yaml").read_text()

    (tmp_path / "train.py").write_text(enable + train)
    output = succeed(plain, tmp_path, *launcher(), "--mixed_precision", "no", *command("accelerate launch", TUTORIAL))
    assert blocks("text", [TUTORIAL])[-1] in output
    assert "deprecat" not in output.lower(), output
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "trained"))
    assert before.keys() == after.keys()  # so the tied head is stored once
    assert not any(after[name].equal(before[name]) for name in before)


IMPORT_EVERYTHING = """
import json, pkgutil, sys
from importlib import import_module, util

import ringspan
from ringspan_patches.integrations import enable, patching

assert not [name for name in sys.argv[1:] if util.find_spec(name)]
ringspan.enable()
for patch in enable.PATCHES:
    if util.find_spec(patch.library):
        import_module(patch.module)
        patching.require(patch.library)

missing = {}
for package in map(import_module, ["ringspan", "ringspan_patches"]):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            import_module(module.name)
        except ModuleNotFoundError as error:
            missing[module.name] = error.name
print(json.dumps(missing))
"""
ON_DEMAND = {
    "ringspan.axolotl": "axolotl",
    "ringspan.kernels.fused_merge": "triton",
    "ringspan.kernels.listed_programs": "triton",
    "ringspan.cli.check.zero": "deepspeed",
    "ringspan.cli.evaluate.plot": "matplotlib",
    "ringspan.cli.plan.plot": "matplotlib",
    "ringspan.verl": "verl",
    "ringspan_patches.integrations.verl.engine": "verl",
    "ringspan_patches.integrations.verl.groups": "verl",
}


def modules_that_lack_a_package(install, folder, absent):
    """It also makes sure that no patch of an installed library needs an absent one."""
    return json.loads(succeed(install, folder, "python", "-c", IMPORT_EVERYTHING, *absent).splitlines()[-1])


@pytest.mark.parametrize("extra", ["", slow("trl"), slow("deepspeed")])
def test_every_command_imports_and_every_patch_applies(installed, tmp_path, extra):
    absent = {"deepspeed", "trl", "peft", "triton", "matplotlib", "tensorboard", "wandb", "PIL", "lightning"} - {extra}
    absent |= {"axolotl", "verl"}
    if torch.version.cuda:  # that build requires Triton
        absent.remove("triton")
    missing = modules_that_lack_a_package(installed(f"ringspan[{extra}]" if extra else "ringspan"), tmp_path, absent)
    assert missing == {module: package for module, package in ON_DEMAND.items() if package in absent}


@pytest.mark.slow
def test_the_check_imports_on_a_bare_gpu_image(installed, tmp_path):
    image = installed(*GPU_IMAGE, without=NOT_ON_THE_GPU_IMAGE)
    missing = modules_that_lack_a_package(image, tmp_path, NOT_ON_THE_GPU_IMAGE)
    assert [name for name in missing if ".cli.check" in name] == ["ringspan.cli.check.zero"]


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_the_check_runs_on_a_bare_gpu_image(installed, tmp_path, part):
    image = installed(*GPU_IMAGE, without=NOT_ON_THE_GPU_IMAGE)
    output = succeed(image, tmp_path, "ringspan", "check", part, "--device", "cpu", "--ranks", 2)
    results = json.loads((tmp_path / "ringspan-check.json").read_text())["parts"][part]["results"]
    has_run = any(result["status"] in ("ok", "measured") for result in results)
    assert "ringspan[deepspeed]" in output if part == "deepspeed" else has_run


TWO_RANKS = f"--config_file {ROOT}/configs/torch.yaml {ROOT}/examples"
TRAINER = f"--config_file {ROOT}/configs/fsdp2.yaml {ROOT}/examples"
PATHS = {  # the extra, the command, and words of its output
    "verify": ("", "ringspan verify MODEL", " exact "),
    "plan": ("", "ringspan plan MODEL --seq-len 8k --gpus 2 --docs texts.jsonl", "zigzag"),
    "plan's picture": ("plot", "ringspan plan MODEL --seq-len 8k --gpus 2 --plot plan.png", "zigzag"),
    "eval": ("", "ringspan eval MODEL --data text.txt --lengths 512 --depths 50 --needles 1", "ringspan[plot]"),
    "finetune": ("", f"LAUNCH {TWO_RANKS}/finetune.py MODEL text.txt --seq-len 200 --steps 2", "saved to"),
    "distil": ("", f"LAUNCH {TWO_RANKS}/distil.py MODEL MODEL text.txt --seq-len 200 --steps 2", "saved to"),
    "grpo": ("trl", f"LAUNCH {TRAINER}/grpo.py MODEL --use_cpu --rooms 4 --max_steps 1 --output_dir out", "cp=2"),
}
WITHOUT_THEIR_EXTRA = {
    "plan's picture": ("plot", PATHS["plan's picture"][1]),
    "dpo": ("trl", f"python {ROOT}/examples/dpo.py"),
    "grpo": ("trl", f"python {ROOT}/examples/grpo.py"),
    "a DeepSpeed config": ("deepspeed", f"ringspan run arguments.py {ROOT}/configs/zero2.json"),
}


def words(line, model):
    meanings = {"MODEL": [model], "LAUNCH": launcher()}
    return [each for word in line.split() for each in meanings.get(word, [word])]


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_a_path_runs_with_its_own_extra_alone(installed, model, tmp_path, path):
    extra, line, expected = PATHS[path]
    (tmp_path / "text.txt").write_text(TEXTS[1], encoding="utf-8")
    (tmp_path / "texts.jsonl").write_text(json.dumps({"text": TEXTS[1]}))
    output = succeed(installed(f"ringspan[{extra}]" if extra else "ringspan"), tmp_path, *words(line, model))
    assert expected in output and "deprecat" not in output.lower(), output


@pytest.mark.slow
@pytest.mark.parametrize("path", WITHOUT_THEIR_EXTRA)
def test_a_path_names_the_extra_that_it_lacks(installed, model, tmp_path, path):
    extra, line = WITHOUT_THEIR_EXTRA[path]
    script = "import sys, transformers; transformers.TrainingArguments(use_cpu=True, deepspeed=sys.argv[1])"
    (tmp_path / "arguments.py").write_text(script)
    code, output = installed("ringspan").run(*words(line, model), cwd=tmp_path)
    assert code and f'pip install "ringspan[{extra}]"' in output, output


@pytest.mark.slow
def test_pretraining_needs_an_extra_only_for_tensorboard(installed, tmp_path):
    pretrain = "python", ROOT / "examples/pretrain.py", CONFIG, *small_run(tmp_path)
    code, output = installed("ringspan").run(*pretrain, cwd=tmp_path)
    assert code and 'pip install "ringspan[examples]"' in output, output
    succeed(installed("ringspan"), tmp_path, "ringspan", "pretrain", "--init", "starter.yaml")
    succeed(
        installed("ringspan"), tmp_path, "ringspan", "pretrain", "starter.yaml", *pretrain[3:], "cp=2", "output=quiet"
    )
    output = succeed(installed("ringspan[examples]"), tmp_path, *pretrain, "output=logged")
    assert "deprecat" not in output.lower(), output
    assert (tmp_path / "quiet/model/config.json").exists() and list(tmp_path.glob("logged/logs/events*"))


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("source", "extras"), [("wheel", ""), ("git", "[examples,plot,deepspeed]")])
def test_a_clean_install_works_outside_the_checkout(tmp_path, source, extras):
    def run(*command):
        code, output = run_program(*command, cwd=tmp_path, env=without_the_checkout(), timeout=1200)
        assert code == 0, output
        return output

    run(sys.executable, "-m", "venv", "env")
    tools, url = tmp_path / "env/bin", f"git+file://localhost{ROOT}"  # older pips want a host
    pip = tools / "pip", "install", "--no-compile", "-c", ROOT / "constraints/tested.txt"
    if source == "wheel":
        run(tools / "pip", "wheel", "--no-deps", url)
        (wheel,) = tmp_path.glob("ringspan-*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert {"ringspan/py.typed", "ringspan_patches/py.typed"} <= set(names)
        assert all(name.startswith("ringspan") for name in names)
        url = wheel.as_uri()
    run(*pip, "torch")
    run(*pip, f"ringspan{extras} @ {url}")

    model = save_tiny_model(tmp_path / "model")
    assert " exact " in run(tools / "ringspan", "verify", model)
    assert "zigzag" in run(tools / "ringspan", "plan", model, "--seq-len", "128k", "--gpus", 2)
    shutil.copy(ROOT / "examples/finetune.py", tmp_path)
    shutil.copy(ROOT / "configs/torch.yaml", tmp_path)
    (tmp_path / "text.txt").write_text(TEXTS[1])
    launch = tools / "accelerate", "launch", "--config_file", "torch.yaml", "--main_process_port", free_port()
    assert "saved to" in run(*launch, "finetune.py", model, "text.txt", "--seq-len", 200, "--steps", 2)

    (tmp_path / "corpus.txt").write_text("".join(TEXTS)[:2000], encoding="utf-8")
    train = blocks("python", [TUTORIAL])[0].replace(MODEL, str(model)).replace("8192", "256")
    (tmp_path / "train.py").write_text(train)
    flags = "--config_file", ROOT / "configs/fsdp2.yaml", "--main_process_port", free_port()
    assert "ringspan: dp=1 cp=2" in run(tools / "ringspan", "run", tools / "accelerate", "launch", *flags, "train.py")
