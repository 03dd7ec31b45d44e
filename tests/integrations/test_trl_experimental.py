"""TRL's experimental and asynchronous trainers equal the same script without a flag, or are refused by name."""

from importlib import import_module

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

import ringspan
from tests.integrations.common import outcome, trainer_arguments
from tests.integrations.trl_common import assert_equal, sum_of_ids, texts, watch_caches

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trl_models")]

SHORT = {"max_completion_length": 6}
# The prefix of each one's class names, what its trainer takes beside the model, and its settings.
KINDS = {
    "online_dpo": ("OnlineDPO", ["reward_funcs", "ref_model"], {"max_new_tokens": 6}),
    "gkd": ("GKD", ["teacher_model"], {"max_new_tokens": 6}),
    "gold": ("GOLD", ["teacher_model"], SHORT),
    "iw_opd": ("IWOPD", ["teacher_model"], SHORT),
    "gmpo": ("GMPO", ["reward_funcs"], SHORT | {"num_generations": 4}),
    "sdft": ("SDFT", [], SHORT | {"num_generations": 2}),
    "sdpo": ("SDPO", ["reward_funcs"], SHORT | {"num_generations": 4}),
}


def as_a_chat(row):
    user, assistant = {"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}
    return {"prompt": [user], "messages": [user, assistant], "privileged_context": row["answer"]}


def make_trainer(folder, kind, backend, cp, **changes):
    prefix, takes, settings = KINDS[kind]
    module, path = import_module(f"trl.experimental.{kind}"), folder.parent / "chat"
    arguments = trainer_arguments(folder, backend, cp, max_steps=2, learning_rate=0.01, **settings | changes)
    args = getattr(module, f"{prefix}Config")(**arguments)
    model, other = (AutoModelForCausalLM.from_pretrained(path) for _ in range(2))
    other.lm_head.weight.data *= 0.5
    parts = {"reward_funcs": sum_of_ids, "teacher_model": other, "ref_model": other}
    data = texts(16, prompt=range(10, 20), answer=range(3, 9)).map(as_a_chat, remove_columns="answer")
    data = data.select_columns("messages") if "teacher_model" in takes else data.remove_columns("messages")
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    return getattr(module, f"{prefix}Trainer")(
        model, args=args, train_dataset=data, processing_class=tokenizer, **{name: parts[name] for name in takes}
    )


def train(folder, kind, backend="ddp", cp=1):
    trainer, caches = make_trainer(folder, kind, backend, cp), watch_caches()
    trainer.train()
    return outcome(trainer) | {"caches": caches}


@pytest.mark.parametrize("kind", KINDS)
def test_an_experimental_trainer(job, reference, kind):
    result = job(4, train, kind, "ddp", 2)
    assert_equal(result, reference(2, train, kind))
    assert result["caches"] == {"RingCache"}


def check_refusals(folder, backend):
    args = AsyncGRPOConfig(**trainer_arguments(folder, backend, 2))
    with pytest.raises(ringspan.UnsupportedError, match=r"AsyncGRPOTrainer cannot run on the ring: .* prefix trees"):
        AsyncGRPOTrainer(str(folder.parent / "policy"), sum_of_ids, args, texts(4, prompt=10))
    module = import_module("trl.experimental.async_distillation")
    with pytest.raises(ringspan.UnsupportedError, match="AsyncDistillationTrainer cannot run on the ring"):
        module.AsyncDistillationTrainer(
            str(folder.parent / "policy"), args=module.AsyncDistillationConfig(**trainer_arguments(folder, backend, 2))
        )
    with pytest.raises(ringspan.UnsupportedError, match=r"OnlineDPOTrainer cannot run on the ring: .* vLLM engines"):
        make_trainer(folder, "online_dpo", backend, 2, use_vllm=True, vllm_mode="colocate")


@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_refusals_name_the_trainer_and_the_cause(job, backend):
    job(2, check_refusals, backend)
