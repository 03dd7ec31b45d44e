"""The validation loss by position, and a router's auxiliary loss, against the plain model in one process."""

from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from ringspan import training
from ringspan_patches.parallel.pipeline.step import Pipeline
from tests.pretraining.runs import CONFIG, exported_config, logged, run, small_run
from tests.support.breadth import slow
from tests.support.models import assert_same, gradients

LENGTHS = 96, 70, 1, 33, 32, 5, 90, 64, 65, 20, 81


def plain_losses(folder, documents):
    model, losses = AutoModelForCausalLM.from_pretrained(folder), defaultdict(list)
    for ids in documents:
        for position, loss in enumerate(cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"), 1):
            bucket = "0-31" if position < 32 else "32-63" if position < 64 else "64-127"
            losses[f"validation_loss_by_position/{bucket}"].append(loss)
            losses["validation_loss"].append(loss)
    return {name: torch.stack(values).mean().item() for name, values in losses.items()}


@pytest.mark.parametrize(
    ("name", "world", "mesh"),
    [
        ("llama", 2, ""),
        slow("llama", 4, "pp=2 cp=2 microbatches=2"),
        slow("llama", 4, "tp=2"),
        slow("mixtral", 2, "pp=2 microbatches=2"),
        slow("qwen3.5", 2, "cp=2"),
    ],
)
def test_losses_by_position_are_those_of_each_document_alone(ranks, tmp_path, name, world, mesh):
    documents = [torch.randint(257, (length,), generator=torch.Generator().manual_seed(length)) for length in LENGTHS]
    separate = training.Documents.write(tmp_path / "separate", [ids.tolist() for ids in documents]).folder
    arguments = [*small_run(tmp_path / "source", name), f"validation_data={separate}", *mesh.split()]
    trained, only = tmp_path / "trained", tmp_path / "only"
    ranks(world, run, arguments, trained, "steps=3", "warmup_steps=0")
    files = sorted(trained.glob("[cm]*/**/*"))
    ranks(world, run, arguments, trained, "evaluate_only=true")
    ranks(
        world, run, arguments, only, "evaluate_only=true", "from_scratch=false", f"model={trained / 'model'}", "data=-"
    )
    assert sorted(trained.glob("[cm]*/**/*")) == files and [path.name for path in only.iterdir()] == ["logs"]
    for scalar, expected in plain_losses(trained / "model", documents).items():
        for output, logs in (trained, "logs"), (trained, "logs/evaluation"), (only, "logs/evaluation"):
            assert logged(output, scalar, logs).tolist() == pytest.approx([expected], rel=1e-5)


def start(arguments):
    with redirect_stdout(StringIO()) as printed:
        training.Curriculum(training.read_settings(training.PretrainSettings, CONFIG, arguments))
    return printed.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(("split", "warns"), [("train", True), ("validation", False)])
def test_validating_on_the_training_data_gets_a_warning(ranks, tmp_path, split, warns):
    (corpus := tmp_path / "corpus").mkdir()
    for name, text in ("train", "Some text. " * 20), ("validation", "Other words. " * 20):
        (corpus / f"{name}.txt").write_text(text)
    data = f"data={corpus}", f"validation_data={{path: {corpus}, split: {split}}}"
    (printed,) = ranks(1, start, [*small_run(tmp_path / "source"), *data, f"output={tmp_path}"])
    assert (f"warning: validation_data has the very documents of {corpus}" in printed) == warns


def first_step(*arguments):
    """What the run prints, its first batch, and this rank's part of that step's loss and gradients."""
    seen, step = [], Pipeline.step

    def watched(pipe, batch):
        loss = step(pipe, batch)
        seen.extend([batch, {"loss": loss} | gradients(pipe.model)])
        return loss

    with patch.object(Pipeline, "step", watched):
        return run(*arguments, "steps=1", "from_scratch=false", "packing=cut"), *seen


@pytest.mark.parametrize(
    ("name", "world", "changes", "is_on"),
    [
        slow("mixtral", 1, [], True),
        slow("mixtral", 2, ["cp=2", "microbatches=2"], True),
        ("mixtral", 2, ["pp=2", "microbatches=2"], True),
        slow("qwen3.5 moe", 1, ["microbatches=2"], True),
        slow("mixtral", 1, ["router_loss=false"], False),
        slow("mixtral", 1, ["config={output_router_logits: false}"], False),
    ],
)
def test_the_routers_loss_is_in_the_gradient(ranks, tmp_path, name, world, changes, is_on):
    results = ranks(world, first_step, small_run(tmp_path / "source", name), tmp_path, *changes)
    printed, batch, _ = results[0]
    assert f"auxiliary loss is {'on' if is_on else 'off'}" in printed
    assert not exported_config(tmp_path)["output_router_logits"]

    lengths = batch["cu_seq_lens_q"].diff().tolist()  # without its kernels, the plain hybrid takes no packed batch
    columns = batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    apart = {
        name: pad_sequence(columns[name].flatten().split(lengths), True, filler)
        for name, filler in {"input_ids": 0, "attention_mask": 0, "labels": -100}.items()
    }

    def plain(with_router):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "source").train()
        loss = model(**apart, output_router_logits=with_router, use_cache=False).loss
        loss.backward()
        return {"loss": loss.detach()} | gradients(model)

    found = {weight: value for _, _, part in results for weight, value in part.items()}
    assert_same(found, plain(is_on))
    with pytest.raises(AssertionError):
        assert_same(found | {"loss": plain(not is_on)["loss"]}, plain(not is_on))
