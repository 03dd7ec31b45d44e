"""The files in configs/, and `ringspan run` under each launcher."""

import json
import math
import os

import pytest
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from safetensors.torch import load_file

import ringspan
from ringspan.__main__ import main
from ringspan.options import Options
from ringspan_patches.integrations import ring
from tests.integrations import script
from tests.integrations.common import samples
from tests.support.breadth import slow
from tests.support.files import ROOT, free_port, run_python, save_tiny_model
from tests.support.models import assert_same, tiny_model

CONFIGS = ROOT / "configs"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    tiny_model().save_pretrained(folder / "model")
    torch.save(samples(8, length=30), folder / "data.pt")
    settings = (
        "--use_cpu --optim sgd --learning_rate 0.1 --max_steps 2 --per_device_train_batch_size 2 --disable_tqdm 1"
    )
    return [str(folder / "model"), str(folder / "data.pt"), *settings.split(), "--save_strategy", "no"]


def run_script(folder, arguments, yaml=None):
    if yaml:
        given = launch_command_parser().parse_args(["--config_file", str(yaml), "--mixed_precision", "no", "script"])
        given.main_process_port = free_port()
        os.environ.update(prepare_multi_gpu_env(_validate_launch_command(given)[0]))
    if torch.distributed.get_world_size() > 1:
        ringspan.enable()
    script.main([*arguments, "--output_dir", str(folder)])
    return folder


def assert_trained_like_one_process(folder, reference, arguments):
    expected = reference(1, run_script, arguments)
    assert_same(load_file(folder / "model.safetensors"), load_file(expected / "model.safetensors"))


@pytest.mark.parametrize(
    "name", ["fsdp2.yaml", slow("ddp.yaml"), slow("zero2.json"), "zero3.json", slow("zero3_offload.json")]
)
def test_config_file(job, reference, arguments, tmp_path, name):
    if name.endswith(".yaml"):
        folder = job(2, run_script, arguments, CONFIGS / name)
    else:
        config = json.loads((CONFIGS / name).read_text()) | {"zero_force_ds_cpu_optimizer": False}  # no compiling
        (tmp_path / name).write_text(json.dumps(config))
        folder = job(2, run_script, [*arguments, "--deepspeed", str(tmp_path / name)])
    assert_trained_like_one_process(folder, reference, arguments)


LAUNCHERS = {
    "accelerate": "accelerate.commands.launch --config_file configs/fsdp2.yaml --mixed_precision no "
    "--main_process_ip 127.0.0.1 --main_process_port {port} -m",
    "accelerate-deepspeed": "accelerate.commands.launch --use_deepspeed --num_processes 2 --deepspeed_config_file "
    "configs/zero3.json --zero3_init_flag true --main_process_ip 127.0.0.1 --main_process_port {port} -m",
    "deepspeed": "deepspeed.launcher.runner --num_accelerators 2 --master_addr 127.0.0.1 --master_port {port} --module",
    "torchrun": "torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port} -m",
}


@pytest.mark.slow  # the fine-tuning example's test has a real launcher in the quick suite
@pytest.mark.parametrize(
    ("launcher", "config"),
    [("accelerate", None), ("deepspeed", "zero3.json"), ("torchrun", "zero2.json"), ("accelerate-deepspeed", None)],
)
def test_running_an_unedited_script(reference, arguments, tmp_path, launcher, config):
    launch = LAUNCHERS[launcher].format(port=free_port()).split()
    flag = ["--deepspeed", CONFIGS / config] if config else []
    code, output = run_python(
        "-m", *launch, "ringspan", "run", script.__file__, *arguments, *flag, "--output_dir", tmp_path
    )
    assert code == 0, output
    assert output.count("ringspan: dp=1 cp=2 tp=1, kernel cpu, 30 tokens per rank of the first batch's 60") == 1
    assert_trained_like_one_process(tmp_path, reference, arguments)


@pytest.mark.slow
def test_expert_parallel_in_a_process_that_has_imported_nothing(reference, arguments, tmp_path):
    tiny_model("mixtral", num_local_experts=4).save_pretrained(tmp_path / "model")
    arguments, launch = [str(tmp_path / "model"), *arguments[1:]], LAUNCHERS["accelerate"].format(port=free_port())
    command = *launch.split(), "ringspan", "run", "--set", "expert_parallel=2", script.__file__, *arguments
    code, output = run_python("-m", *command, "--output_dir", tmp_path / "out")
    assert code == 0, output
    assert_trained_like_one_process(tmp_path / "out", reference, arguments)


@pytest.mark.slow
def test_the_script_runs_as_under_python_and_no_library_is_loaded_for_it(tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'beside'")
    (tmp_path / "my script.py").write_text(
        "import sys, beside\n"
        "loaded = {'accelerate', 'deepspeed', 'transformers', 'trl'} & sys.modules.keys()\n"
        "print(__name__, beside.NAME, sys.argv[1:], loaded)\n"
        "sys.exit(7)"
    )
    code, output = run_python(
        "-m", "ringspan", "--local_rank=1", "run", tmp_path / "my script.py", "-m", "--help", "a b"
    )
    assert (code, output.strip()) == (7, "__main__ beside ['--local_rank=1', '-m', '--help', 'a b'] set()")


@pytest.mark.parametrize(
    ("setting", "message"),
    [("tile_token=8", "Write 'tile_tokens'"), ("offload=1", "of type bool"), ("offload", "Write NAME=VALUE")],
)
def test_a_bad_setting_stops_the_run_before_the_script(capsys, setting, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--set", setting, script.__file__])
    assert message in capsys.readouterr().err


def run_with_settings(folder, second_call):
    (folder / "train.py").write_text(f"import ringspan\nringspan.enable({second_call})")
    flags = "--checkpointing", "--set=offload=True", "--set=route=neighbour", "--set=timeout=9"
    main(["run", *flags, str(folder / "train.py")])
    (on_ring,) = ring.start_ring(1, 1, {}, torch.device("cpu")).attach(tiny_model())
    assert on_ring.model.is_gradient_checkpointing
    return on_ring.options


def test_settings_add_to_the_scripts_own_and_never_contradict_them(job):
    expected = Options(offload=True, route="neighbour", timeout=9, tile_tokens=4)
    assert job(1, run_with_settings, "tile_tokens=4, offload=True") == expected
    with pytest.raises(AssertionError, match="timeout is 5 in the script's"):
        job(1, run_with_settings, "timeout=5")


def test_a_missing_script_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["run", "nowhere.py"])
    assert "there is no script 'nowhere.py'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_dpo_example_learns_in_bf16(tmp_path):
    pairs = [{"prompt": f"Question {n}:", "chosen": " yes" * 9, "rejected": " no" * 7} for n in range(8)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    launch = f"--config_file configs/fsdp2.yaml --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    settings = "--use_cpu --num_train_epochs 1 --learning_rate 1e-3 --logging_steps 1 --output_dir"
    files = save_tiny_model(tmp_path / "model"), tmp_path / "pairs.jsonl"
    command = *launch.split(), "examples/dpo.py", *files, *settings.split(), tmp_path / "out"
    code, output = run_python("-m", "accelerate.commands.launch", *command)
    assert code == 0 and "ringspan: dp=1 cp=2" in output and "deprecat" not in output.lower(), output
    logs = json.loads((tmp_path / "out/checkpoint-8/trainer_state.json").read_text())["log_history"]
    assert logs[0]["loss"] == pytest.approx(math.log(2), abs=0.01)  # the policy starts as the reference
    assert logs[-1]["loss"] < 0.9 * logs[0]["loss"]
    assert load_file(tmp_path / "out/model.safetensors").keys() == tiny_model().state_dict().keys()
