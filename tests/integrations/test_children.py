"""`ringspan run` reaches the processes that a trainer's command line starts, and leaves the others alone."""

import json
import os
import sys
import venv

import pytest

from ringspan_patches.integrations import children
from tests.integrations import script
from tests.integrations.test_launchers import CONFIGS, arguments, assert_trained_like_one_process  # noqa: F401
from tests.support.files import free_port, run_program


def python(folder, *command, **variables):
    """With `folder` as the user's own entry of PYTHONPATH and PATH, and outside any job."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RINGSPAN_")}
    for name in "PYTHONPATH", "PATH":
        inherited[name] = os.pathsep.join(filter(None, [str(folder), inherited.get(name)]))
    return run_program(sys.executable, *command, env=inherited | variables)


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


CHAIN = {
    "command": f"#!{sys.executable}\nimport subprocess, sys\nsubprocess.run([sys.executable, '-m', 'inner'])",
    "inner.py": "import os, sys\nos.execv(sys.executable, [sys.executable, '-m', 'spawner', 'x'])",
    "spawner.py": """
import multiprocessing

def train():
    from transformers import TrainingArguments  # it imports accelerate halfway through
    from ringspan_patches.integrations import patching, ring

    patching.require("accelerate", "transformers")
    print("patched:", hasattr(TrainingArguments.__post_init__, "__wrapped__"), ring._options, ring._checkpointing)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
""",
}


@pytest.mark.slow
def test_the_flags_pass_through_a_console_script_a_subprocess_an_exec_and_a_spawn(tmp_path):
    write(tmp_path, CHAIN)
    code, output = python(tmp_path, "-m", "ringspan", "run", "--set", "offload=true", "--checkpointing", "command")
    assert code == 0 and "patched: True {'offload': True} True" in output, output


@pytest.mark.parametrize("has_its_own", [False, True])
def test_an_unrelated_child_sees_no_difference(tmp_path, has_its_own):
    write(tmp_path, {"sitecustomize.py": "print('mine ran', flush=True)"} if has_its_own else {})
    look = "import sys; print(sys.path, sys.modules.get('sitecustomize'), {'torch', 'ringspan'} & sys.modules.keys())"
    start = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {look!r}])"
    passing_on = f"import runpy; runpy.run_path({children.__file__!r})['pass_on']({{}}); "  # it needs no torch
    code, output = python(tmp_path, "-c", passing_on + start)
    assert (code, output) == python(tmp_path, "-c", start)
    assert output.count("mine ran") == 2 * has_its_own and output.endswith("set()\n")


OWN_LOOP = "import torch; torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step(); print('stepped')"


@pytest.mark.parametrize("parent", ["run", pytest.param("enable", marks=pytest.mark.slow)])
def test_a_child_with_a_loop_of_its_own_is_stopped(tmp_path, parent):
    start = f"import subprocess, sys\nsys.exit(subprocess.call([sys.executable, '-c', {OWN_LOOP!r}]))"
    write(tmp_path, {"run.py": start, "enable.py": f"import ringspan\nringspan.enable()\n{start}"})
    through = ["-m", "ringspan", "run"] if parent == "run" else []
    code, output = python(tmp_path, *through, tmp_path / f"{parent}.py", PARALLELISM_CONFIG_CP_SIZE="2")
    assert code == 1 and "asked for by accelerate's config" in output and "stepped\n" not in output, output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torch.distributed.run", "accelerate.commands.launch"])
def test_a_command_that_starts_its_own_ranks_trains_on_the_ring(reference, arguments, tmp_path, launcher):  # noqa: F811
    training = [script.__file__, *arguments, "--output_dir", str(tmp_path)]
    if launcher.startswith("torch"):
        flags = f"--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
        training += ["--deepspeed", str(CONFIGS / "zero2.json")]
    else:
        flags = "--config_file configs/fsdp2.yaml --mixed_precision no --main_process_ip 127.0.0.1 "
        flags += f"--main_process_port {free_port()}"
    command = json.dumps([sys.executable, "-m", launcher, *flags.split(), *training])
    write(tmp_path, {"cli.py": f"import subprocess\nsubprocess.run({command}, check=True)"})
    code, output = python(tmp_path, "-m", "ringspan", "run", tmp_path / "cli.py")
    assert code == 0 and output.count("ringspan: dp=1 cp=2") == 1, output
    assert_trained_like_one_process(tmp_path, reference, arguments)


def test_a_python_without_ringspan_runs_until_it_trains(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch").mkdir()
    stand_ins = {
        "torch/__init__.py": "from . import optim",
        "torch/optim.py": "class Optimizer: ...",
        "accelerate.py": "",
    }
    write(tmp_path, stand_ins)
    variables = {"PYTHONPATH": os.pathsep.join([children._STARTUP, str(tmp_path)])}
    program = "import accelerate, torch; print('imported', flush=True); torch.optim.Optimizer()"
    code, output = run_program(tmp_path / "other/bin/python", "-c", program, cwd=tmp_path, env=variables)
    assert code == 1 and output.startswith("imported") and "its Python has no ringspan" in output, output
