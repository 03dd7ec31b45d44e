"""The stock Trainer with a flag, against the same script without it."""

import multiprocessing
import warnings
from contextlib import nullcontext, suppress

import deepspeed
import numpy as np
import pytest
import torch
from accelerate import ParallelismConfig
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, __version__

import ringspan
from tests.integrations.common import (
    BACKENDS,
    assert_same_outcome,
    auto_config,
    collate,
    crop_at_random,
    outcome,
    samples,
    trainer_arguments,
    watch_tokens,
)
from tests.support.breadth import cases, slow
from tests.support.models import VOCABULARY, assert_same, tiny_model
from tests.support.watching import tokens_in_linear_layers

FLOPS = ("total_flos",)  # it counts padding, which depends on dp, and under ZeRO-3 it finds no weights


def load_model(folder, kind="llama", **changes):
    """Under ZeRO-3, `from_pretrained` goes through `zero.Init`."""
    return AutoModelForCausalLM.from_pretrained(folder.parent / kind, **changes)


@pytest.fixture(scope="module", autouse=True)
def _saved_models(tmp_path_factory):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path_factory.getbasetemp() / "llama")
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    tiny_model("mixtral", **experts).save_pretrained(tmp_path_factory.getbasetemp() / "mixtral")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(22, length=20))


def with_a_penalty(outputs, labels, num_items_in_batch):
    """Not proportional to 1 / num_items_in_batch, so a wrong count cannot cancel a wrong scale."""
    total = cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return total / num_items_in_batch + 0.1 * outputs.logits[:, :10].square().mean()


def logging_on_one_rank(outputs, labels, num_items_in_batch):
    outputs.logits /= 2
    if torch.distributed.get_rank() == 0:
        print(outputs.logits.argmax(-1).tolist())
    return with_a_penalty(outputs, labels, num_items_in_batch)


def with_a_kernel(outputs, labels, num_items_in_batch):
    assert outputs.logits.data_ptr()
    return with_a_penalty(outputs, labels, num_items_in_batch)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.cosine = torch.from_numpy(np.cos(x.detach().cpu().numpy()))
        return torch.tensor(np.sin(x.tolist()), dtype=x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.cosine


def beyond_torch_operators(outputs, labels, num_items_in_batch):
    outputs.logits /= 2  # a second run would do this twice
    total = with_a_penalty(outputs, labels, num_items_in_batch) + InNumpy.apply(outputs.logits).mean()
    traced = torch.jit.trace(lambda x: x.tanh().mean(), torch.zeros(1, 1, 1))
    return total + traced(outputs.logits) + torch.compile(lambda x: x.exp().mean(), backend="aot_eager")(outputs.logits)


LOSSES = {"loss": with_a_penalty, "one rank": logging_on_one_rank, "kernel": with_a_kernel}
LOSSES["beyond torch"] = beyond_torch_operators


def counted(function, calls):
    """Each call adds its first argument to `calls`."""
    return function and (lambda first, *args, **kwargs: calls.append(first) or function(first, *args, **kwargs))


class OwnScale(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, **{"output_logits": True} if self.accelerator.parallelism_config else {})
        return with_a_penalty(outputs, inputs["labels"], num_items_in_batch) * self.accelerator.num_processes


def train(folder, backend="ddp", cp=1, variant="", **changes):
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    arguments = trainer_arguments(folder, backend, cp, include_num_input_tokens_seen="non_padding", **changes)
    args = TrainingArguments(**arguments)
    model = load_model(folder, "mixtral" if variant == "moe" else "llama")
    if variant == "lora":
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    trainer = (OwnScale if variant == "subclass" else Trainer)(
        None if variant == "init" else model,
        args,
        crop_at_random if variant == "crop" else collate,
        Stream() if variant == "stream" else samples(22 if variant == "short" else 24),
        compute_loss_func=counted(LOSSES.get(variant), calls := []),
        model_init=(lambda: load_model(folder)) if variant == "init" else None,
    )
    seen = [] if variant == "moe" else watch_tokens(model)
    with tokens_in_linear_layers() if variant in ("loss", "init") else nullcontext([]) as in_the_head:
        trainer.train()
    assert len(calls) == (2 * trainer.state.global_step if variant in LOSSES else 0), "once for each micro-batch"
    return outcome(trainer) | {"tokens": seen, "in the head": max(in_the_head, default=0)}


@pytest.mark.parametrize(("world", "backend"), cases([2, 4], BACKENDS, quick=[(2, "ddp"), (2, "fsdp"), (2, "zero3")]))
def test_training_equals_one_process(job, reference, backend, world):
    result, expected = job(world, train, backend, 2), reference(1, train)
    # DeepSpeed computes no norm without ZeRO.
    assert_same_outcome(result, expected, FLOPS + ("grad_norm",) * (backend == "zero0"))
    assert result["tokens"][-1] < 0.55 * expected["tokens"][-1]


@pytest.mark.slow
def test_a_ring_of_four_equals_one_process(job, reference):
    assert_same_outcome(job(4, train, "fsdp", 4), reference(1, train))


@pytest.mark.parametrize(
    ("backend", "variant", "changes"),
    [
        ("ddp", "", {"average_tokens_across_devices": False}),
        slow("fsdp", "init", {"label_smoothing_factor": 0.1, "max_grad_norm": 0.5}),
        slow("ddp", "loss", {}),
        slow("ddp", "subclass", {}),
        slow("ddp", "moe", {}),
        slow("ddp", "crop", {"dataloader_num_workers": 2}),
        slow("fsdp", "stream", {"max_steps": 3}),
        slow("ddp", "", {"train_sampling_strategy": "batch_rebalance"}),
        slow("fsdp", "lora", {"gradient_checkpointing": True}),
    ],
)
def test_training_equals_the_same_dp_without_cp(job, reference, backend, variant, changes):
    result, expected = job(4, train, backend, 2, variant, **changes), reference(2, train, "ddp", 1, variant, **changes)
    assert_same_outcome(result, expected)
    assert result["in the head"] <= 0.55 * expected["in the head"]


@pytest.mark.slow
def test_a_loss_function_may_use_numpy_custom_functions_and_compilers(job, reference):
    assert_same_outcome(job(2, train, "ddp", 2, "beyond torch"), reference(1, train, variant="beyond torch"), FLOPS)


def train_on_whole_outputs(folder, variant):
    ringspan.enable(outputs="whole")
    return train(folder, "ddp", 2, variant)


@pytest.mark.parametrize("variant", ["one rank", slow("kernel")])
def test_a_loss_function_that_needs_plain_logits_can_ask_for_them(job, reference, variant):
    assert_same_outcome(job(2, train_on_whole_outputs, variant), reference(1, train, variant=variant), FLOPS)


def check_failing_functions(folder):
    args = TrainingArguments(**trainer_arguments(folder, "ddp", 2))
    trainer, is_first = Trainer(load_model(folder), args, collate), torch.distributed.get_rank() == 0

    def failure(name, function):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception) as caught:
            patch.setattr(trainer, name, counted(function, calls := []))
            patch.setattr(trainer, "compute_metrics", accuracy if "logits" in name else None)
            trainer.evaluate(samples(2))
        assert len(calls) == 1
        assert caught.match(f'{name} was given sharded tensors.*outputs="whole"')  # in the message or in a note
        return caught.value

    def swallowing_errors(logits):
        for _ in range(2 * is_first):
            with suppress(Exception):  # as the logging module does
                print(logits)

    for name, logits_of in (
        ("compute_loss_func", lambda outputs: outputs.logits),
        ("preprocess_logits_for_metrics", lambda logits: logits),
    ):

        def failure_of(read, name=name, logits_of=logits_of):
            return failure(name, lambda first, *_, **__: read(logits_of(first)))

        error = failure_of(lambda logits: logits.data_ptr())
        assert type(error) is type(error.__cause__) is ringspan.UnsupportedError
        error = failure_of(lambda logits: (is_first and logits.tolist(), logits.sum()))
        assert type(error) is type(error.__cause__) is ringspan.RingError
        assert type(failure_of(lambda logits: is_first and logits.tolist())) is ringspan.RingError
        assert type(failure_of(swallowing_errors)) is ringspan.RingError
        assert failure_of(lambda logits: {}["typo"]).args == ("typo",)
        error = failure_of(lambda logits: {}["typo"] if is_first else logits.sum())
        assert type(error) is (KeyError if is_first else ringspan.RingError)
    assert trainer.evaluate(samples(2))["eval_loss"] > 0, "the ranks are still in step"


def test_a_function_that_fails_runs_once_and_raises_on_every_rank(job):
    job(2, check_failing_functions)


@pytest.mark.parametrize("backend", [slow("zero2"), slow("zero3")])
def test_a_loss_function_on_sharded_logits_under_zero(job, reference, backend):
    assert_same_outcome(job(2, train, backend, 2, "loss"), reference(1, train, variant="loss"), FLOPS)


@pytest.mark.slow
def test_zero3_with_checkpointing_and_a_short_last_batch(job, reference):
    result = job(2, train, "zero3", 2, "short", gradient_checkpointing=True)
    assert_same_outcome(result, reference(1, train, variant="short"), FLOPS)


def train_with_cp_size_and_deepspeed(folder):
    config = auto_config(3, train_batch_size=8)
    return train(folder, "zero3", 2, deepspeed=config, parallelism_config=ParallelismConfig(cp_size=2))


@pytest.mark.slow
def test_cp_size_switches_deepspeed_too(job, reference):
    assert_same_outcome(job(2, train_with_cp_size_and_deepspeed), reference(1, train), FLOPS)


def train_after_running_out_of_memory(folder, backend, where, micro_step):
    """Batches of five rows fail, so Trainer goes on to four."""
    changes = {"auto_find_batch_size": True, "include_num_input_tokens_seen": "non_padding"}
    args = TrainingArguments(**trainer_arguments(folder, backend, 2, batch=5, **changes))
    trainer, rows = Trainer(load_model(folder), args, collate, samples(24)), []
    if where == "head":  # so that the error comes in a real step, and not while the model is first tried out
        trainer.model(**collate(samples(2)))
    trainer.model.register_forward_pre_hook(lambda *call: rows.append(len(call[2]["input_ids"])), with_kwargs=True)

    def fail(*_):
        if len(rows) == micro_step:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    mlp = trainer.model.model.layers[1].mlp
    hooks = {"head": trainer.model.lm_head.register_forward_hook, "layer": mlp.register_forward_pre_hook}
    hooks.get(where, mlp.register_full_backward_hook)(fail)
    trainer.train()
    assert rows == [5] * micro_step + [4] * 6
    return outcome(trainer)


@pytest.mark.parametrize(
    ("backend", "where", "micro_step"),
    [("fsdp", "layer", 1), slow("fsdp", "head", 1), slow("fsdp", "backward", 1), slow("ddp", "layer", 2)],
)
def test_auto_find_batch_size_retries(job, reference, backend, where, micro_step):
    if where == "backward" and torch.__version__ < "2.13":
        with pytest.raises(AssertionError, match=r"before torch 2\.13 FSDP2 would give wrong gradients"):
            job(2, train_after_running_out_of_memory, backend, where, micro_step)
        return
    result = job(2, train_after_running_out_of_memory, backend, where, micro_step)
    assert_same_outcome(result, reference(1, train), FLOPS)


def enable_without_a_flag(folder):
    ringspan.enable()
    ringspan.enable()
    return train(folder)


def test_nothing_changes_without_a_flag(job, reference):
    result, expected = job(2, enable_without_a_flag), reference(2, train)
    assert (result["logs"], result["tokens"]) == (expected["logs"], expected["tokens"])
    assert all(result["weights"][name].equal(weight) for name, weight in expected["weights"].items())


def check_another_way_of_counting(folder):
    count = Trainer._get_num_items_in_batch
    Trainer._get_num_items_in_batch = lambda *args: count(*args) / torch.distributed.get_world_size()
    with pytest.raises(ringspan.UnsupportedError, match=f"counting targets, which transformers {__version__} "):
        train(folder, cp=2)


def test_a_version_that_would_scale_the_loss_wrongly_is_refused(job):
    job(2, check_another_way_of_counting)


def accuracy(prediction):
    guesses, labels = prediction.predictions.argmax(-1)[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels).sum() / (labels != -100).sum(), "rows": len(labels)}


def evaluate(folder, backend="ddp", cp=1):
    if cp == 1:
        deepspeed.init_distributed()  # on the CPU, nothing else does that in time for `zero.Init`
    args = TrainingArguments(**trainer_arguments(folder, backend, cp, per_device_eval_batch_size=3))
    trainer = Trainer(load_model(folder), args, collate, samples(8), samples(7, seed=1))
    seen = watch_tokens(trainer.model)
    with tokens_in_linear_layers() as heads:
        before = trainer.evaluate()["eval_loss"]
    tokens = seen[-1], heads[-1]
    if cp == 1:
        trainer.model._is_accelerate_prepared = False  # or the reference would train without DDP
    if backend != "zero3":  # Trainer cannot train on the engine that it has made for evaluation
        trainer.train()
    trainer.compute_metrics = accuracy
    after = trainer.evaluate()
    predictions = trainer.predict(samples(5, seed=2, length=30)).predictions
    return {"metrics": [before, after["eval_loss"], after["eval_accuracy"], after["eval_rows"]]}, tokens, predictions


@pytest.mark.parametrize(("world", "backend"), [(2, "ddp"), slow(4, "fsdp"), slow(4, "zero3")])
def test_evaluation_and_prediction(job, reference, world, backend):
    if backend == "fsdp":
        pytest.importorskip("accelerate", "1.16")  # before that, FSDP2 needs an optimizer
    result, tokens, predictions = job(world, evaluate, backend, 2)
    expected, all_tokens, wanted = reference(world // 2, evaluate, "zero3" if backend == "zero3" else "ddp")
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=1e-5)
    assert result["metrics"][-1] == 7
    assert all(part < 0.55 * whole for part, whole in zip(tokens, all_tokens, strict=True))
    assert predictions.shape == (5, 30, VOCABULARY)
    assert np.linalg.norm(predictions - wanted) < 1e-5 * np.linalg.norm(wanted)


def evaluate_with_reduced_logits(folder, cp=1):
    """The replicas' batches have unequal lengths, so Trainer pads the logits first."""
    kinds = []

    def best_and_its_score(logits, labels):
        kinds.append(type(logits).__name__)
        return torch.stack([logits.argmax(-1), logits.log_softmax(-1).amax(-1) * (labels != -100)], dim=-1)

    args = TrainingArguments(**trainer_arguments(folder, "ddp", cp, per_device_eval_batch_size=1))
    trainer = Trainer(load_model(folder), args, collate, preprocess_logits_for_metrics=best_and_its_score)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = trainer.predict(samples(5, seed=1))
    return result.predictions, result.metrics["test_loss"], set(kinds)


@pytest.mark.slow
def test_logits_are_preprocessed_for_metrics_on_each_ranks_tokens(job, reference):
    predictions, loss, kinds = job(4, evaluate_with_reduced_logits, 2)
    wanted, expected_loss, _ = reference(2, evaluate_with_reduced_logits)
    np.testing.assert_allclose(predictions, wanted, atol=1e-4)
    assert loss == pytest.approx(expected_loss, rel=1e-5) and kinds == {"ShardedTensor"}


def train_and_save(folder, backend="ddp", cp=1, resume=None):
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    arguments = trainer_arguments(folder, backend, cp, num_train_epochs=2, optim_args="momentum=0.9", **saving)
    args = TrainingArguments(**arguments | {"per_device_eval_batch_size": arguments["per_device_train_batch_size"]})
    trainer = Trainer(load_model(folder), args, collate, samples(24), samples(4, seed=1))
    trainer.train(resume and str(folder / resume))
    if backend == "fsdp":
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(folder / "final")
    return outcome(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "first", "second"),
    [("ddp", (2, 2), (2, 1)), ("fsdp", (2, 2), (4, 2)), ("zero3", (4, 2), (4, 4))],
)
def test_resuming_under_another_mesh(job, reference, tmp_path, backend, first, second):
    if backend == "ddp":
        pytest.importorskip("transformers", "5.27")  # 5.17 loads the optimizer to the device "cpu:0"
    expected, ignore = reference(1, train_and_save), (*FLOPS, "train_loss")
    assert_same_outcome(job(first[0], train_and_save, backend, first[1], folder=tmp_path), expected, ignore)
    (tmp_path / "final/model.safetensors").unlink()
    resumed = job(second[0], train_and_save, backend, second[1], "checkpoint-2", folder=tmp_path)
    assert_same_outcome(resumed, expected, ignore)
    assert "ringspan" not in (tmp_path / "final/config.json").read_text()
    assert load_file(tmp_path / "final/model.safetensors").keys() <= tiny_model().state_dict().keys()
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "final").named_parameters()), expected["weights"])


def check_steps_per_second(folder):
    arguments = TrainingArguments(**trainer_arguments(folder, "ddp", 2, per_device_eval_batch_size=2))
    trainer = Trainer(tiny_model(), arguments, collate)
    for split, metrics in ("eval", trainer.evaluate(samples(5))), ("test", trainer.predict(samples(5)).metrics):
        assert round(5 * metrics[f"{split}_steps_per_second"] / metrics[f"{split}_samples_per_second"]) == 3


def test_an_evaluation_of_three_steps_counts_three(job):
    job(2, check_steps_per_second)
