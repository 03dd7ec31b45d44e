"""`enable(expert_parallel=...)`, against the same script in one process."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import ringspan
from ringspan import UnsupportedError
from tests.integrations.common import assert_same_outcome, collate, outcome, samples, trainer_arguments, zero_config
from tests.parallel.test_experts import ON_EXPERTS, moe
from tests.parallel.training import with_lora
from tests.support.models import assert_same, gradients, plain_batch, tiny_model


def experts_per_rank(model):
    weight = next(x for name, x in model.named_parameters() if name.endswith(".down_proj"))
    return len(weight) // weight.device_mesh["expert"].size()


def train(folder, size=0, lora=False, resume=None, tp=1, fsdp=None, **changes):
    """With a size of 0, in one process."""
    adam = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 0.5}
    arguments = trainer_arguments(folder, "fsdp" if size else "ddp", 2 if size else 1, **adam | changes)
    if size:
        ringspan.enable(expert_parallel=size, tile_tokens=16)
        arguments["parallelism_config"] = ParallelismConfig(cp_size=2, tp_size=tp)
        arguments["per_device_train_batch_size"] *= tp
        arguments["fsdp_config"] |= fsdp or {}
    model = with_lora(moe(), **ON_EXPERTS) if lora else moe()
    trainer = Trainer(model, TrainingArguments(**arguments), collate, samples(24))
    trainer.train(resume_from_checkpoint=resume)
    assert size < 2 or experts_per_rank(model) == 4 // size
    trainer.save_model()
    return outcome(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "size", "settings"),
    [
        (2, 2, {}),
        (4, 2, {"fsdp": {"activation_checkpointing": True, "cpu_ram_efficient_loading": True}}),
        (4, 4, {"lora": True, "gradient_checkpointing": True}),
        (4, 2, {"tp": 2}),
    ],
)
def test_trainer_equals_one_process(job, reference, world, size, settings):
    expected = reference(1, train, lora=settings.get("lora", False))
    result = job(world, train, size, **settings)
    result["weights"] = {name.replace("_checkpoint_wrapped_module.", ""): x for name, x in result["weights"].items()}
    assert_same_outcome(result, expected, ignore=("total_flos",))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_trainer_resumes_under_another_size(job, tmp_path, form):
    settings = {"fsdp": {"state_dict_type": form}, "save_strategy": "steps", "save_steps": 1}
    expected = job(1, train, folder=tmp_path / "alone")
    job(4, train, 2, folder=tmp_path / "2", **settings)
    for size, checkpoint in (1, "2/checkpoint-1"), (4, "1/checkpoint-2"):
        result = job(4, train, size, resume=str(tmp_path / checkpoint), folder=tmp_path / str(size), **settings)
        assert_same(result["weights"], expected["weights"])
    if form == "FULL_STATE_DICT":
        assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("4", "alone")))


def check_own_loop(_, copies, **plugin):
    ringspan.enable(expert_parallel=2)
    sizes = ParallelismConfig(cp_size=2, dp_replicate_size=copies, dp_shard_size=2 // copies)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **plugin)
    accelerator = Accelerator(cpu=True, parallelism_config=sizes, fsdp_plugin=plugin)
    plain, model = moe(output_router_logits=True), moe(output_router_logits=True)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    batches = [plain_batch(1, 20 + 9 * replica, replica) for replica in range(2)]
    (sum(plain(**batch).loss for batch in batches) / 2).backward()
    accelerator.backward(model(**batches[dist.get_rank() // 2]).loss)
    norm, expected = (
        accelerator.clip_grad_norm_(model.parameters(), 1),
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1),
    )
    assert_same(gradients(model) | {"norm": norm}, gradients(plain) | {"norm": expected})
    assert experts_per_rank(model) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("copies", "plugin"),
    [
        (2, {"auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": False}),
        (1, {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["MixtralExperts"]}),
        (1, {}),
    ],
)
def test_accelerate_clips_as_one_process(job, copies, plugin):
    job(4, check_own_loop, copies, **plugin)


def check_refusals(_):
    ringspan.enable(expert_parallel=2)
    with pytest.raises(UnsupportedError, match="expert_parallel=2 cannot be combined with DDP"):
        Accelerator(cpu=True, parallelism_config=ParallelismConfig(cp_size=2))
    with pytest.raises(UnsupportedError, match="expert_parallel=2 cannot be combined with DeepSpeed"):
        deepspeed.initialize(model=moe(), config=zero_config(0, 2, train_batch_size=1))
    plugin, dense = FullyShardedDataParallelPlugin(fsdp_version=2), tiny_model()
    accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(cp_size=2), fsdp_plugin=plugin)
    with pytest.raises(UnsupportedError, match="LlamaForCausalLM has none"):
        accelerator.prepare(dense, torch.optim.SGD(dense.parameters()))


def test_other_backends_and_a_dense_model_are_refused(job):
    job(2, check_refusals)
