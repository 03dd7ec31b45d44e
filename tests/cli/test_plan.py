"""`ringspan plan`, as a user runs it."""

import json

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from transformers import AutoConfig, AutoTokenizer

from benchmarks.memory import llama, llama_3_8b
from ringspan.__main__ import main
from ringspan.cli.check.job import CheckJob, Sizes
from ringspan.cli.check.report import Report, describe_machine
from ringspan.cli.check.results import Result
from ringspan.cli.plan.lengths import pack_row, parse_length, read_lengths
from ringspan.training import tokenize
from ringspan_patches.integrations.deepspeed.flag import Flag, read_flag
from tests.support.breadth import slow
from tests.support.files import save_tiny_model


@pytest.fixture
def plan(tmp_path, capsys):
    def run(arguments, *more, config=None):
        (config or llama_3_8b()).save_pretrained(folder := tmp_path / "my model")
        try:
            code = main(["plan", str(folder), *arguments.split(), *map(str, more)])
        except SystemExit as usage_error:
            code = usage_error.code
        printed, errors = capsys.readouterr()
        if code == 2:
            return code, errors
        return code, json.loads(printed) if "--json" in arguments else printed

    return run


def unsplittable(config):
    """With an odd number of heads in a group, only cp is left."""
    config.num_key_value_heads, config.num_attention_heads = 11, 33
    config.hidden_size, config.head_dim = 33 * 128, 128
    return config


def test_work_and_bytes(plan):
    code, report = plan("--seq-len 64k --gpus 8 --cp 4 --json", config=unsplittable(llama_3_8b()))
    contiguous, zigzag = report["layouts"].values()
    assert (code, report["mesh"]) == (0, {"dp": 2, "cp": 4})
    assert sum(contiguous["pairs_per_rank"]) == sum(zigzag["pairs_per_rank"]) == 32 * 65536 * 65537 // 2
    assert (contiguous["busiest_over_mean"], zigzag["busiest_over_mean"]) == pytest.approx((2 - 1 / 4, 1), rel=1e-4)
    assert contiguous["capacity_wasted"] == pytest.approx(3 / 7, rel=1e-4)
    assert zigzag["forward_bytes_per_layer"] == 3 * 16384 * (2 * 11 * 128 * 2)  # rank 0 needs all the others' K and V

    # A ring step's n x n / 2 pairs take as long as its n keys on the link.
    _, report = plan(
        "--seq-len 64k --gpus 8 --cp 4 --json --tflops 100 --bandwidth 10", config=unsplittable(llama_3_8b())
    )
    assert report["estimated_hiding_length"] == round(4 * 2 * (11 * 512 / 10e9) / (4 * 33 * 128 / 100e12))


def test_documents_and_windows(plan):
    config = AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=100)
    _, report = plan("--seq-len 1k --gpus 2 --cp 2 --json --docs 300 24", config=config)
    pairs = sum(min(token + 1, 100) for doc in (300, 24, 300, 24, 300, 24, 52) for token in range(doc))
    assert (report["documents"], sum(report["layouts"]["zigzag"]["pairs_per_rank"])) == (7, pairs)


def test_the_recommended_configs_load(plan, tmp_path):
    _, report = plan("--seq-len 1M --gpus 8 --json --deepspeed --output", tmp_path / "ds.json")
    assert report["fits"] and report["parameters"] == 8_030_261_248
    assert read_flag(json.loads((tmp_path / "ds.json").read_text())) == Flag(report["mesh"]["cp"], report["options"])

    _, text = plan("--seq-len 256k --gpus 16 --output", tmp_path / "fsdp.yaml", "--plot", tmp_path / "plan.png")
    config = load_config_from_file(str(tmp_path / "fsdp.yaml"))
    assert (config.num_machines, config.num_processes) == (2, 16)
    assert f"cp={config.parallelism_config['parallelism_config_cp_size']}" in text
    with open("configs/fsdp2.yaml") as shipped:
        assert config.fsdp_config == yaml.safe_load(shipped)["fsdp_config"]
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_no_config_is_offered_that_leaves_ringspan_off(plan):
    assert plan("--seq-len 1k --gpus 8 --json")[1]["mesh"]["cp"] == 2
    code, report = plan("--seq-len 1k --gpus 8 --cp 1 --json")
    assert (code, report["configs"]) == (0, None) and "call ringspan.parallelize(" in report["notes"][-1]


@pytest.mark.slow
def test_without_a_ring_the_figures_are_those_of_parallelize(plan):
    request = "--seq-len 1k --gpus 8 --cp 1 --json"
    assert plan(request, "--deepspeed")[1]["memory"] == plan(request)[1]["memory"]
    configs = plan(request, "--pretrain")[1]["configs"]
    assert [kind for kind, config in configs.items() if config] == ["pretrain"]
    assert plan("--seq-len 1k --gpus 8 --zero-offload optimizer --json")[1]["fewest_gpus"] == 2


@pytest.mark.slow
def test_what_does_not_fit_gets_the_nearest_that_does(plan):
    request = "--gpu a100-40 --host-memory 0 --json"
    code, report = plan(f"--seq-len 512k --gpus 4 {request}")
    assert (code, report["fits"], report["configs"]) == (1, False, None)
    longest, fewest = report["longest_row"]["with_offload"], report["fewest_gpus"]
    for length, gpus, code in (longest, 4, 0), (longest + 1024, 4, 1), ("512k", fewest, 0), ("512k", fewest - 8, 1):
        assert plan(f"--seq-len {length} --gpus {gpus} {request}")[0] == code
    assert "for optimizer state.\nThe nearest that fits: this length on 2 GPUs." in plan("--seq-len 1k --gpus 1")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seq-len 0 --gpus 8", "not a length"),
        ("--seq-len 1.000 --gpus 8", "not a length"),
        ("--seq-len 999999999M --gpus 8", "past the planner's limit"),
        ("--seq-len 1k --gpus 0", "--gpus must be from 1"),
        ("--seq-len 1k --gpus 8 --cp 5", "nearest to 5 is 4"),
        ("--seq-len 1k --gpus 8 --memory nan", "--memory must be from"),
        ("--seq-len 32M --gpus 8 --docs 1", "more than 131,072 documents"),
        ("--seq-len 1k --gpus 8 --docs missing.txt", "neither a length nor a file"),
        pytest.param(f"--seq-len 1k --gpus 8 --docs {'1000,' * 60}", "name too long", id="a pasted list"),
        ("--seq-len 1k --gpus 8 --plot missing/plan.png", "folder that exists"),
        ("--seq-len 1k --gpus 8 --output ds.json", "with --deepspeed"),
        ("--seq-len 1k --gpus 8 --lora -1", "--lora must be from 0"),
        ("--seq-len 1k --gpus 8 --dtype nf4", "add --lora"),
        ("--seq-len 1k --gpus 8 --batch-size 0", "--batch-size must be from 1"),
        ("--seq-len 1k --gpus 8 --rows 0", "--rows must be from 1"),
        ("--seq-len 1k --gpus 6 --cp 2 --rows 2", "splits 2 sequences evenly"),
        ("--seq-len 1k --gpus 8 --pretrain --lora 8", "trains all weights"),
        ("--seq-len 1k --gpus 8 --pretrain --zero 2", "shards with FSDP2"),
        ("--seq-len 1k --gpus 8 --zero 2 --zero-offload all", "needs --zero 3"),
        ("--seq-len 1k --gpus 8 --zero-offload all --optimizer sgd", "swaps sgd for Adam"),
        ("--seq-len 1k --gpus 1 --zero-offload optimizer", "DeepSpeed runs without ringspan"),
        ("--seq-len 1k --gpus 8 --zero 2 --dtype fp32", "Leave --dtype out"),
        ("--seq-len 1k --gpus 8 --measured README.md", "needs a report of `ringspan check`"),
        ("--seq-len 1k --gpus 8 --docs docs 5", "one corpus alone"),
    ],
)
def test_bad_arguments(plan, arguments, message):
    code, text = plan(arguments)
    assert code == 2 and message in text


def test_a_model_without_attention_cannot_be_planned(plan):
    code, text = plan("--seq-len 1k --gpus 8", config=AutoConfig.for_model("mamba"))
    assert code == 2 and "no attention layers" in text


@pytest.mark.parametrize("kind", ["t5", "bloom", *map(slow, ["xglm", "mpt", "reformer", "rwkv", "paligemma", "xlm"])])
def test_a_refused_model_gets_that_answer_and_no_config(plan, tmp_path, kind):
    code, report = plan("--seq-len 1k --gpus 8 --json --output", tmp_path / "a.yaml", config=AutoConfig.for_model(kind))
    assert (code, report["fits"]) == (3, False) and report["refused"]
    assert not (tmp_path / "a.yaml").exists()


@pytest.mark.slow
def test_a_vision_language_model_is_planned_but_not_for_pretraining(plan):
    config = AutoConfig.for_model("qwen3_vl")
    code, report = plan("--seq-len 64k --gpus 8 --json", config=config)
    assert code == 0 and report["command"]
    code, text = plan("--seq-len 64k --gpus 8 --pretrain", config=config)
    assert code == 2 and "only causal language models" in text


@pytest.mark.slow
def test_a_document_past_the_learned_positions_is_refused(plan):
    config = AutoConfig.for_model("gpt2")
    code, report = plan("--seq-len 1025 --gpus 2 --json", config=config)
    assert code == 3 and "wpe has learned only 1024" in report["refused"]
    assert plan("--seq-len 8k --gpus 2 --docs 1024", config=config)[0] == 0
    assert plan("--seq-len 8k --gpus 2 --pretrain", config=config)[0] == 0


@pytest.mark.slow
def test_adafactor_under_fsdp_gets_a_warning(plan):
    assert "Note: Trainer's adafactor fails" in plan("--seq-len 1k --gpus 2 --optimizer adafactor")[1]


def test_lora_on_a_70b_model_fits_one_machine(plan):
    config = llama(128256, 8192, 28672, 80, 64, 8)
    code, report = plan("--seq-len 128k --gpus 8 --lora 16 --json", config=config)
    kinds = report["memory"]["bytes_by_kind"]
    adapters = 16 * 80 * (2 * (8192 + 8192) + 2 * (8192 + 1024) + 3 * (8192 + 28672))
    assert code == 0 and "tp" not in report["mesh"]
    assert kinds["weights"] == pytest.approx((2 * report["parameters"] + 4 * adapters) / 8)
    assert (kinds["gradients"], kinds["optimizer state"]) == (4 * adapters / 8, 8 * adapters / 8)


def test_qlora_fits_a_70b_model_on_one_gpu(plan):
    config = llama(128256, 8192, 28672, 80, 64, 8)
    code, report = plan("--seq-len 8k --gpus 1 --lora 16 --dtype nf4 --json", config=config)
    kinds, embeddings = report["memory"]["bytes_by_kind"], 2 * 128256 * 8192
    frozen = 2 * embeddings + (0.5 + 4 / 64) * (report["parameters"] - embeddings)
    assert code == 0 and kinds["weights"] - kinds["gradients"] == pytest.approx(frozen, rel=1e-3)


def test_zeros_buckets_are_counted_as_the_config_sets_them(plan):
    _, report = plan("--seq-len 8k --gpus 8 --cp 2 --zero 2 --json")
    bucket = report["configs"]["deepspeed"]["zero_optimization"]["reduce_bucket_size"]
    assert report["memory"]["bytes_by_kind"]["ZeRO's buckets"] == 2 * 2 * bucket


def test_uneven_sequences_get_dynamic_and_even_ones_no_ring(plan):
    _, text = plan("--seq-len 32k --gpus 4 --lora 8 --docs 1k 1k 2k 500 32k")
    assert "Recommended for unpacked sequences: dynamic" in text and "ringspan run --set cp=dynamic" in text
    _, text = plan("--seq-len 32k --gpus 4 --lora 8 --docs 4k")
    assert "No ring is needed" in text and "--set cp=" not in text


def test_the_fastest_is_recommended_and_offload_beats_a_second_forward(plan):
    _, report = plan("--seq-len 1M --gpus 8 --json")
    assert report["options"]["offload"] and "keep_attention" not in report["options"]
    rates = [each["tokens_per_second"] for each in (report["time"], *report["runners_up"])]
    assert len(rates) > 2 and rates == sorted(rates, reverse=True)
    assert sum(report["time"]["seconds_by_kind"].values()) == pytest.approx(report["time"]["step_seconds"])


def test_a_report_of_ringspan_check_replaces_the_nominal_rates(plan, tmp_path):
    report = Report(tmp_path / "check.json", describe_machine(0) | {"card": "NVIDIA A100-SXM4-80GB"}, True)
    figures = {"kernel_tflops": 78.0, "layer_tflops": 312.0}
    report.add("kernel-speed", CheckJob(1, 1, Sizes(), tmp_path), [Result("", "measured", "", figures)], 1)
    request = "--seq-len 64k --gpus 2 --json --lora 8"
    nominal, measured = (plan(request, *more)[1]["time"] for more in (["--gpu", "a100"], ["--measured", report.path]))
    for kind, ratio in ("attention", 2), ("weights' arithmetic", 0.5):
        assert measured["seconds_by_kind"][kind] / nominal["seconds_by_kind"][kind] == pytest.approx(ratio, rel=0.01)


def test_a_corpus_and_its_token_folder_give_a_typical_row(tmp_path, capsys):
    model, corpus = save_tiny_model(tmp_path / "model"), tmp_path / "corpus.jsonl"
    corpus.write_text((json.dumps({"body": "a" * 99}) + "\n") * 50)
    tokens = tokenize(corpus, AutoTokenizer.from_pretrained(model), tmp_path, "body").folder
    (shard := tmp_path / "shard").write_text(corpus.read_text())
    for docs in [corpus], [tokens], [shard, "--format=jsonl"]:
        capsys.readouterr()
        assert (
            main(
                ["plan", str(model), "--seq-len=1000", "--gpus=2", "--json", "--field=body", "--docs", *map(str, docs)]
            )
            == 0
        )
        report = json.loads(capsys.readouterr().out)
        assert (report["documents"], sum(report["layouts"]["zigzag"]["pairs_per_rank"])) == (10, 2 * 10 * 5050)


def test_lengths_as_typed():
    assert {parse_length(text) for text in ("131072", "128k", "128K", "131,072", "0.125M", '"128 k"')} == {131072}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['1k\r\n\r\n"200"\r\n 3,000 \r\n', "[1024,200,\n3000]"])
def test_files_of_lengths(tmp_path, text, encoding):
    (file := tmp_path / "my lengths").write_bytes(text.encode(encoding))
    assert pack_row(read_lengths([str(file)]), 5000) == [1024, 200, 3000, 776]
    file.write_bytes("5\n\nlength\n".encode(encoding))
    with pytest.raises(ValueError, match="my lengths, line 3: 'length' is not a length"):
        read_lengths([str(file)])
