"""Where an online trainer generates: on the ring if it can, and else on each rank, with one warning."""

import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.models import unwrap_model_for_generation
from trl.trainer import grpo_trainer

import ringspan
from ringspan_patches.features.generation.decode import DecodeStep
from tests.integrations.trl_common import assert_equal, online_settings, run, sum_of_ids, texts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trl_models")]


def sample(trainer, prompts):
    """As the manual says: `ringspan.generate`, with the same prompts on all ranks."""
    batch = trainer.processing_class.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    arguments = {**batch, "generation_config": trainer.generation_config}
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        rows = ringspan.generate(model, **arguments) if trainer.has_a_ring else model.generate(**arguments)
    return rows[:, batch["input_ids"].shape[1] :].tolist()


def roll_out(prompts, trainer):
    ids = trainer.processing_class(prompts).input_ids
    return {"prompt_ids": ids, "completion_ids": sample(trainer, ids), "logprobs": None}


class OwnTurn(GRPOTrainer):
    def _generate_single_turn(self, *args, **kwargs):
        return super()._generate_single_turn(*args, **kwargs)


class OwnTurnOnTheRing(GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        return sample(self, prompt_ids), None, None


class SamplesAlone(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            with unwrap_model_for_generation(model, self.accelerator) as unwrapped:
                unwrapped.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, do_sample=False)


def train(folder, backend="ddp", cp=1, kind=GRPOTrainer, model="policy", callback=False, parts=None, **changes):
    """The outcome, with ringspan's warnings about generation."""
    args = GRPOConfig(**online_settings(folder, backend, cp, **{"num_generations": 2, "max_steps": 2} | changes))
    data = texts(8, prompt=range(10, 20))
    torch.manual_seed(0)
    trainer = kind(str(folder.parent / model), sum_of_ids, args, data, data.take(2), **parts or {})
    trainer.has_a_ring, SamplesAlone.accelerator = cp > 1, trainer.accelerator
    if callback:
        trainer.add_callback(SamplesAlone)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = run(trainer)
    return result | {"warnings": [str(each.message) for each in caught if "generates by itself" in str(each.message)]}


CONTINUOUS = {  # by default, each rank's cache would take half of the machine's memory
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 8, "max_batch_tokens": 256, "max_memory_percent": 0.01},
}
LORA = {"peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)}


@pytest.mark.parametrize(
    ("world", "backend", "changes"),
    [
        (4, "fsdp", {"parts": LORA, "beta": 0.1}),
        (4, "zero3", {"parts": LORA}),
        (4, "zero3", {"ds3_gather_for_generation": False}),
        (4, "fsdp", {"model": "experts"}),
        (2, "ddp", {"pad_to_multiple_of": 16, "top_k": 20, "repetition_penalty": 1.2}),
        (4, "fsdp", {"kind": OwnTurnOnTheRing}),
        (4, "zero3", {"parts": {"rollout_func": roll_out}}),
    ],
)
def test_on_the_ring(job, reference, world, backend, changes):
    result = job(world, train, backend, 2, **changes)
    assert_equal(result, reference(world // 2, train, **changes))
    assert result["caches"] == {"RingCache"} and not result["warnings"]


@pytest.mark.parametrize(
    ("world", "backend", "changes", "reason"),
    [
        (2, "ddp", {"cache_implementation": "static"}, "cache_implementation='static'"),
        (4, "fsdp", {"generation_kwargs": {"prefill_chunk_size": 4}}, "prefill_chunk_size"),
        (4, "zero3", {"kind": OwnTurn}, "Its own _generate_single_turn"),
        (2, "ddp", CONTINUOUS, "continuous_batching"),
    ],
)
def test_on_each_rank(job, reference, world, backend, changes, reason):
    result = job(world, train, backend, 2, **changes)
    assert_equal(result, reference(world // 2, train, **changes))
    (warning,) = result["warnings"]
    assert reason in warning and "RingCache" not in result["caches"]


def train_with_a_late_refusal(*args):
    def refuse(*_):
        raise ringspan.UnsupportedError("It has other keys.")

    DecodeStep.attend = refuse
    return train(*args)


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_a_refusal_after_the_first_token_leaves_no_trace(job, reference, backend):
    result = job(2, train_with_a_late_refusal, backend, 2)
    assert_equal(result, reference(1, train))
    (warning,) = result["warnings"]
    assert "It has other keys." in warning


def test_a_callback_may_sample_on_the_main_process_alone(job, reference):
    result = job(2, train, "ddp", 2, callback=True)
    assert_equal(result, reference(1, train))
    assert result["caches"] == {"RingCache", "DynamicCache"} and not result["warnings"]


def use_tools(folder, backend="ddp", cp=1):
    def look_up(key: int) -> str:
        """Reads a register.

        Args:
            key: Any number.
        """
        if dist.get_rank() % cp == 0:
            return str(key)
        torch.rand(())  # the other ranks fall out of step in their random numbers, and get no answer
        raise TimeoutError

    def parse_response(tokenizer, ids, **_):
        """A random model writes no tool calls, so half of its turns are read as one."""
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"key": sum(ids)}}}
        return {"role": "assistant", "content": "", **({"tool_calls": [call]} if sum(ids) % 2 else {})}

    grpo_trainer.parse_response = parse_response
    sampling = {"max_completion_length": 200, "generation_kwargs": {"max_new_tokens": 4}}
    args = GRPOConfig(**online_settings(folder, backend, cp, num_generations=2, max_steps=2, **sampling))
    data = texts(8, prompt=range(10, 20)).map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    return run(GRPOTrainer(str(folder.parent / "chat"), sum_of_ids, args, data, data.take(2), tools=[look_up]))


def test_the_turns_after_a_tool_call_follow_the_first_rank(job, reference):
    result = job(4, use_tools, "ddp", 2)
    assert_equal(result, reference(2, use_tools))
    assert result["caches"] == {"RingCache"} and result["logs"][0]["tools/call_frequency"] > 0


def train_a_subclass(folder, backend="ddp", cp=1):
    settings = online_settings(folder, backend, cp, num_generations=2, max_steps=2)

    @dataclass
    class OwnConfig(RLOOConfig):
        def __post_init__(self):
            super().__post_init__()
            self.learning_rate *= self.world_size

    class OwnTrainer(RLOOTrainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.bonus = self.accelerator.num_processes + self.accelerator.process_index

        def get_train_dataloader(self):
            count = self.args.generation_batch_size // self.accelerator.num_processes
            own = list(self.train_dataset)[self.accelerator.process_index :: self.accelerator.num_processes]
            return DataLoader([row for row in own for _ in range(2)], count, collate_fn=list)

        def _calculate_rewards(self, *args):
            rewards = super()._calculate_rewards(*args)
            return rewards * self.accelerator.gather(torch.tensor(self.bonus)).sum()

    data = texts(8, prompt=range(10, 20))
    return run(OwnTrainer(str(folder.parent / "policy"), sum_of_ids, OwnConfig(**settings), data, data.take(2)))


@pytest.mark.parametrize("backend", ["fsdp", "zero2"])
def test_a_subclass_counts_rings(job, reference, backend):
    result = job(4, train_a_subclass, backend, 2)
    assert_equal(result, reference(2, train_a_subclass))
    assert result["caches"] == {"RingCache"}
