"""A prompt's completions go into one micro-batch where that changes no result, and nowhere else."""

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

import ringspan
from ringspan_patches.integrations.trl.groups import order_is_free
from tests.integrations.trl_common import assert_equal, online_settings, run, sum_of_ids, texts
from tests.support.breadth import slow
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("trl_models")


class OwnLoss(GRPOTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs).square()


KINDS = {"grpo": (GRPOConfig, GRPOTrainer), "rloo": (RLOOConfig, RLOOTrainer), "own": (GRPOConfig, OwnLoss)}
LENGTH = 12  # of each prompt


def train(folder, backend="ddp", cp=1, kind="grpo", model="policy", prompts=8, share_prefixes=True, **changes):
    """The outcome, with the prompts of each forward in training: those with a gradient, and those without."""
    if cp > 1:
        ringspan.enable(share_prefixes=share_prefixes)
    config, trainer_class = KINDS[kind]
    defaults = {"num_generations": 4, "num_generations_eval": 2, "beta": 0.1, "max_steps": 2}
    args = config(**online_settings(folder, backend, cp, **defaults | changes))
    data = texts(prompts, prompt=LENGTH)
    trainer = trainer_class(str(folder.parent / model), sum_of_ids, args, data, data.take(2))
    batches = {"trained": [], "scored": []}

    def record(module, _, inputs):
        if inputs.get("fused_lm_head") and trainer.model.training:
            kind = "trained" if torch.is_grad_enabled() else "scored"
            batches[kind].append([tuple(row) for row in inputs["input_ids"][:, :LENGTH].tolist()])

    for each in filter(None, (trainer.model, trainer.ref_model)):
        each.register_forward_pre_hook(record, with_kwargs=True)
    return run(trainer) | batches


def prompts_computed(batches):
    return sum(len(set(batch)) for batch in batches)


@pytest.mark.parametrize(
    ("world", "backend", "changes"),
    [
        (2, "ddp", {"num_iterations": 2, "epsilon": 0.01}),  # some ratios are clipped
        slow(4, "fsdp", {"batch": 8}),
        slow(2, "zero2", {"kind": "rloo", "num_iterations": 2, "epsilon": 0.01}),
        *(slow(2, "ddp", {"loss_type": name}) for name in ("grpo", "dr_grpo", "cispo", "sapo", "vespo")),
        slow(2, "ddp", {"loss_type": "luspo", "importance_sampling_level": "sequence"}),
        slow(2, "ddp", {"steps_per_generation": 2, "gradient_accumulation_steps": 4}),
    ],
)
def test_each_micro_batch_has_one_prompt(job, reference, world, backend, changes):
    result, expected = job(world, train, backend, 2, **changes), reference(world // 2, train, **changes)
    assert_equal(result, expected)
    for kind in ("trained", "scored"):
        assert prompts_computed(result[kind]) == len(result[kind]) > 0
    assert prompts_computed(expected["trained"]) > len(expected["trained"])


@pytest.mark.slow
def test_rows_stay_in_their_optimizer_step(job, reference):
    """A generation lasts for a step and a half, and each epoch ends in a short step."""
    changes = {"steps_per_generation": 3, "prompts": 3, "max_steps": 6}
    result, expected = job(2, train, "ddp", 2, **changes), reference(1, train, **changes)
    assert_equal(result, expected)
    assert prompts_computed(result["trained"]) < prompts_computed(expected["trained"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"share_prefixes": False},
        {"loss_type": "bnpo"},
        {"top_entropy_quantile": 0.5},
        {"entropy_coef": 0.1},
        {"model": "experts"},
        {"kind": "own"},
    ],
)
def test_trls_order_stays_where_it_matters(job, reference, changes):
    result, expected = job(2, train, "ddp", 2, **changes), reference(1, train, **changes)
    assert_equal(result, expected)
    assert result["trained"] == expected["trained"]


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("changes", "is_free"), [({}, True), ({"attention_dropout": 0.1}, False), (DYNAMIC_ROPE, False)]
)
def test_some_models_depend_on_the_order(changes, is_free):
    trainer = object.__new__(RLOOTrainer)
    trainer.model, trainer.aux_loss_enabled = tiny_model(**changes), False
    assert order_is_free(trainer) == is_free
