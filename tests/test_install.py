"""The package as others get it."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from ringspan_patches.frameworks import patching
from tests.support.files import ROOT, TEXTS, free_port, run_python, save_tiny_model


def test_importing_ringspan_needs_only_torch():
    heavy = "{'transformers', 'deepspeed', 'accelerate', 'ringspan_patches'}"
    assert run_python("-c", f"import ringspan, sys; assert not {heavy} & set(sys.modules)")[0] == 0


def test_errors_quote_the_version_ranges_of_setup_py():
    for library, versions in patching._SUPPORTED.items():
        assert f'"{library}{versions}"' in (ROOT / "setup.py").read_text()


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("source", "extras"), [("wheel", ""), ("git", "[examples,plot,deepspeed]")])
def test_a_clean_install_works_outside_the_checkout(tmp_path, source, extras):
    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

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
