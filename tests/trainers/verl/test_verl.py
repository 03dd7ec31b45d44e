"""verl's worker on the ring, against the same worker with verl's own engine."""

import pickle
import random
from functools import partial

import pytest
import torch
import transformers
from verl.utils import model as verl_models
from verl.utils import tensordict_utils

from ringspan.errors import UnsupportedError
from ringspan_patches.integrations.verl.plan import by_tokens
from tests.support.watching import tokens_in_linear_layers
from tests.trainers.verl.job import ENGINES, collect, dispatch, make_worker, rollouts, save_model

MODEL, ACTOR = "actor_rollout_ref.model", "actor_rollout_ref.actor"
SUMMED = "loss", "grad_norm", "actor/pg_loss", "actor/entropy_loss", "kl_loss", "critic/vf_loss"
ONCE = sum(len(row["responses"]) for row in rollouts()) + sum(len(row["prompts"]) for row in rollouts()[:4])
IN_FULL = sum(len(row["input_ids"]) for row in rollouts())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def _load_critic(local_path, model_config, **_):
    """verl's own asks for flash attention, which needs a GPU."""
    return transformers.AutoModelForTokenClassification.from_pretrained(local_path, config=model_config)


def run(path, cp, overrides=(), temperature=0.7, hooked=False, **settings):
    torch.manual_seed(0)
    verl_models.load_valuehead_model = _load_critic
    worker, rows = make_worker(path, cp, *overrides, **settings), rollouts()
    batch = partial(dispatch, worker, rows, temperature)
    if hooked:
        worker.engine.module.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    worker.infer_batch(batch(compute_loss=False))  # the first forward in each mode also probes the model
    with tokens_in_linear_layers(56) as in_layers:
        output = worker.infer_batch(batch(compute_loss=False, calculate_sum_pi_squared=True))
    # A row's last token is scored against the next row's first, and verl never reads that.
    columns = {} if output is None else output.exclude("metrics")
    parts = list(
        filter(None, collect({name: [x[:-1].clone() for x in rows.unbind()] for name, rows in columns.items()}))
    )
    result = {name: torch.cat([x for part in parts for x in part[name]]) for name in parts[0]}
    seen = {"inference": sum(collect(sum(in_layers))) // 4}
    if settings.get("role") != "ref":
        worker.train_mini_batch(batch(mini_batch_size=len(rows)))
        with tokens_in_linear_layers(56) as in_layers:
            output = worker.train_mini_batch(batch(mini_batch_size=len(rows)))
        seen["training"] = sum(collect(sum(in_layers))) // 8  # with the recompute
        metrics = collect(None if output is None else tensordict_utils.get(output, "metrics"))[0]
        result |= {name: torch.tensor(metrics[name]).float() for name in SUMMED if name in metrics}
        result |= {name: weight.full_tensor().detach() for name, weight in worker.engine.module.named_parameters()}
    return result, seen


_expected = {}


def compare(ranks, world, path, cp, **case):
    if (key := (world, path, str(case))) not in _expected:
        _expected[key], _ = ranks(world, run, path, None, **case)[0]
    result, seen = ranks(world, run, path, cp, **case)[0]
    torch.testing.assert_close(result, _expected[key], rtol=1e-4, atol=2e-5)
    return seen


@pytest.mark.parametrize("cp", [2, "dynamic"])
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"tokens": 230, "temperature": [0.5 + i % 3 / 2 for i in range(16)]},
        {"overrides": [f"{MODEL}.use_remove_padding=False", f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"]},
        {"overrides": [f"{MODEL}.lora_rank=4"]},
        {"role": "ref"},
        {"role": "critic"},
    ],
    ids=["rows", "tokens", "padded", "lora", "ref", "critic"],
)
def test_it_equals_verls_engine_and_computes_each_prompt_once(ranks, model, cp, case):
    seen = compare(ranks, 2, model, cp, **case)
    runs = 2 if "lora" in str(case) else 1  # an adapter has the counted width too
    assert all(ONCE <= tokens / runs <= ONCE + 16 < IN_FULL / 2 for tokens in seen.values()), seen  # with spare tokens


def test_a_hook_on_the_head_still_acts(ranks, model):
    compare(ranks, 2, model, 2, hooked=True)


@pytest.mark.parametrize(("cp", "case"), [(2, {"tokens": 120}), ("dynamic", {"rows": 1})])
def test_groups_meet_across_four_ranks(ranks, tmp_path, cp, case):
    seen = compare(ranks, 4, save_model(tmp_path, tie_word_embeddings=True), cp, **case)
    assert max(seen["inference"], seen["training"]) <= ONCE + 32


@pytest.mark.parametrize("mode", ["policy_loss.loss_mode=kl_cov", "loss_agg_mode=seq-mean-token-sum-norm"])
def test_a_loss_that_depends_on_the_micro_batches_keeps_verls(ranks, model, mode):
    compare(ranks, 2, model, "dynamic", overrides=[f"{ACTOR}.{mode}"], rows=2)


def tokens_in_the_head(path, cp):
    worker = make_worker(path, cp)
    with tokens_in_linear_layers(97) as tokens:
        worker.train_batch(dispatch(worker, rollouts(2, 4, prompt=100, response=600)))
    return max(tokens)


@pytest.mark.parametrize("cp", [2, "dynamic"])
def test_no_rank_builds_the_whole_logits(ranks, model, cp):
    assert ranks(2, tokens_in_the_head, model, cp) == [512, 512]


def resume(path, folder):
    saving = f"{ACTOR}.checkpoint.save_contents=[model,optimizer,extra]"
    ring, plain = make_worker(path, 2, saving), make_worker(path, None, saving)
    ring.train_batch(dispatch(ring, rollouts()))
    ring.save_checkpoint(folder)
    plain.load_checkpoint(folder)
    torch.testing.assert_close(*(dict(each.engine.get_per_tensor_param()[0]) for each in (ring, plain)), rtol=0, atol=0)


def test_verls_engine_loads_the_checkpoint_and_gives_the_rollout_the_same_weights(ranks, model, tmp_path):
    ranks(2, resume, model, str(tmp_path))


def refusals(path, with_images):
    for setting, cause in [
        (f"{ACTOR}.ulysses_sequence_parallel_size=2", "both cut the sequence"),
        (f"{ENGINES['actor']}.batch_invariant=true", "batch_invariant"),
        (f"{MODEL}.enable_activation_offload=true", "enable_activation_offload"),
        (f"{ACTOR}.strategy=fsdp_turbo", "strategy=fsdp2"),
        (f"{ENGINES['actor']}.cp=0", "whole number"),
        (f"{ENGINES['actor']}.cp=3", "does not divide"),
        (f"{MODEL}.path={with_images}", "only text models"),
        (f"++{ENGINES['actor']}.options={{ofload:true}}", "ofload"),
    ]:
        with pytest.raises(Exception, match=cause):
            make_worker(path, 2, setting)
    worker = make_worker(path, 2)
    assert pickle.loads(pickle.dumps(worker.engine_config)).strategy == "ringspan"  # as Ray sends a critic's
    with pytest.raises(UnsupportedError, match="score_centering"):
        worker.infer_batch(dispatch(worker, rollouts(), score_centering=True))
    stock = transformers.LlamaForCausalLM.forward
    make_worker(path, None, f"++{MODEL}={{use_fused_kernels:true,fused_kernel_options:{{impl_backend:torch}}}}")
    with pytest.raises(UnsupportedError, match="fused forward"):
        worker.infer_batch(dispatch(worker, rollouts()))
    with pytest.raises(UnsupportedError, match="fused forward"):
        make_worker(path, 2)
    transformers.LlamaForCausalLM.forward = stock


def test_refusals(ranks, model, tmp_path):
    transformers.Qwen2VLConfig(architectures=["Qwen2VLForConditionalGeneration"]).save_pretrained(tmp_path)
    ranks(2, refusals, model, str(tmp_path))


def test_any_plan_has_each_row_once_within_the_limit():
    draw, made = random.Random(0), 0
    for _ in range(500):
        world, size, limit = draw.choice([1, 2, 4]), draw.choice([1, 2, 3, 8]), draw.randint(100, 900)
        groups = [list(range(i * size, (i + 1) * size)) for i in range(world * draw.randint(1, 5))]
        lengths = [draw.randint(1, 100) for _ in range(len(groups) * size)]
        if plan := by_tokens(groups, lengths, limit, world, draw.random() < 0.5):
            made += 1
            assert len(plan) % world == 0
            assert sorted(row for rows in plan for row in rows) == list(range(len(lengths)))
            assert all(0 < sum(lengths[row] for row in rows) <= limit for rows in plan)
    assert made == 500
