"""The checks of one model type. Each gives a verdict (exact, refused, not built, no plan or WRONG) and a remark."""

import copy
import warnings
from contextlib import nullcontext
from functools import cache

import torch
import transformers

import ringspan
from ringspan import UnsupportedError
from ringspan.comm.in_process import play_ring
from ringspan.options import Options
from ringspan_patches.model.attention import configs_of
from ringspan_patches.model.layers import kind_of
from ringspan_patches.verify.batches import make_batches
from ringspan_patches.verify.compare import (
    NEAR_MISS,
    TOLERANCE,
    NoFloat32,
    compare,
    loss_or_outputs,
    relative_errors,
    to_float64,
)
from ringspan_patches.verify.images import has_vision
from ringspan_patches.verify.models import build_model, with_ring_attention
from ringspan_patches.verify.shrink import without_randomness
from tests.parallel.training import backward, on_mesh
from tests.support.generation import assert_generates
from tests.support.models import gradients, mean, on_ring, saved_and_loaded, step, switch_modes
from tests.sweep import diffusion
from tests.sweep.exceptions import COMPLETIONS, LEFT_OUT, fitted

CP, LENGTH = 3, 45
CAVEATS = {
    "on the full batch": "whole logits on each rank",
    "gathered sequence": "some layers run on the gathered sequence",
}
CAVEATS |= {
    "every rank gathers": "some operations gather their operands",
    "got a sequence to shard": "nothing is sharded",
}
TASKS = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "speech": transformers.AutoModelForSpeechSeq2Seq,
    "ctc": transformers.AutoModelForCTC,
}


@cache
def _build(kind):
    """`kind` is a model type, with one of `TASKS` after a slash unless it is checked as a language model."""
    kind, _, task = kind.partition("/")
    if task == "diffusers":
        if (found := diffusion.model_and_batch(kind)) is None:
            raise LookupError("The sweep cannot make up its config or its inputs.")
        return found[0].apply(without_randomness), {"plain": found[1]}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(COMPLETIONS.get(kind, {})))
    if hasattr(config, "is_decoder") and not task:
        config.is_decoder = True
    for name in ("decoder_start_token_id", "pad_token_id") if config.is_encoder_decoder else ():
        setattr(config, name, getattr(config, name, None) or 0)
    model = with_ring_attention(saved_and_loaded(build_model(config, None, cls=TASKS.get(task)))).train()
    batches = fitted(model, make_batches(model, LENGTH))
    assert step(copy.deepcopy(model), lambda own: loss_or_outputs(own, batches["plain"]))["loss"].isfinite()
    return model, batches


def family_model(kind):
    """A tiny model of the type, loaded from files, and its batches."""
    model, batches = _build(kind)
    return copy.deepcopy(model), batches


def _loss_after_an_evaluation(model, batch):
    return loss_or_outputs(switch_modes(model), batch)


def check(kind, **options):
    """On a ring in this process."""
    if reason := next((reason for reason, kinds in LEFT_OUT.items() if kind.partition("/")[0] in kinds), None):
        return "not built", reason
    try:
        plain, batches = family_model(kind)
    except LookupError as error:
        return "not built", str(error)
    except Exception as error:
        return "not built", " ".join(f"{type(error).__name__}: {error}".split())[:200]
    on_text_alone = (
        "/" not in kind and has_vision(plain) and not any("pixel_values" in batch for batch in batches.values())
    )
    if options:
        batches = {"plain": batches["plain"]}
    copies = [copy.deepcopy(plain) for _ in range(CP)]

    def play(ring):
        settings = {"loss": _loss_after_an_evaluation, "options": Options(**options)}
        return compare(plain, copies[ring.rank], batches, ring, TOLERANCE, **settings)

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes = play_ring(CP, play)[0]
    except UnsupportedError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"
    for outcome in outcomes:
        if not outcome.exact and not outcome.refusal:
            return "WRONG", f"{outcome.batch}: {outcome.errors[0]}"
    if outcomes[0].refusal:
        return "refused", outcomes[0].refusal
    remarks = [f"{outcome.batch} rows are refused" for outcome in outcomes if outcome.refusal]
    remarks += ["checked on text alone"] * on_text_alone
    remarks += ["confirmed in fp64"] * any(outcome.precision == "fp64" for outcome in outcomes)
    messages = " ".join(str(warning.message) for warning in caught)
    remarks += [remark for clue, remark in CAVEATS.items() if clue in messages]
    return "exact", "; ".join(remarks)


def check_capability(kind, capability):
    """On a ring in this process. A capability that some layer lacks need not work, but must not be wrong."""
    plain, batches = family_model(kind)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (is_declared,) = on_ring(
                plain, 1, lambda own: all(capability in kind_of(x).supports for x in own.modules())
            )
            verdict, remark = _judge(plain, lambda: CAPABILITIES[capability](plain, batches))
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"
    return verdict, remark or ("" if is_declared else "not declared")


def _error_in(plain, batch):
    def play(own):
        with NoFloat32() if plain.dtype == torch.float64 else nullcontext():  # a mode holds only in its own thread
            return step(own, batch)

    return relative_errors(mean(on_ring(plain, CP, play)), step(plain, batch))[0]


def _with_shared_prefixes(plain, batches):
    batch = {name: x.repeat(3, 1) if torch.is_tensor(x) else x for name, x in batches["plain"].items()}
    for ids in batch["input_ids"], batch["labels"]:
        ids[1:, -9:] = ids[:1, -9:] + torch.tensor([[1], [2]])
    return _error_in(plain, batch)


def _with_padding_computed(plain, batches):
    """A query whose window has only padding gets SDPA's result, so the plain model uses that if it can."""
    if plain._supports_sdpa:
        plain.set_attn_implementation("sdpa")
    batch = {name: x[1:] if torch.is_tensor(x) else x for name, x in batches["padded"].items()}
    return _error_in(plain, batch | {"labels": batch["input_ids"]})


def _with_decoding(plain, batches):
    for config in configs_of(plain.modules()):  # the plain model cannot add a router's loss while it decodes
        vars(config).update({"output_router_logits": False} if hasattr(config, "output_router_logits") else {})
    prompts = {name: batches["padded"][name][:2] for name in ("input_ids", "attention_mask")}
    try:
        assert_generates(plain.eval(), CP, **prompts, max_new_tokens=3, do_sample=False)
    except AssertionError as failure:  # a near miss runs again in fp64
        return float(str(failure).partition("off by ")[2] or "inf"), str(failure)
    return 0.0, ""


CAPABILITIES = {"shared prefixes": _with_shared_prefixes, "padding": _with_padding_computed, "decoding": _with_decoding}


def check_on_mesh(kind, axis):
    """On two gloo ranks, under the type's own tp_plan or pp_plan."""
    plain, batches = family_model(kind)
    if not getattr(plain.config.get_text_config(), f"base_model_{axis}_plan", None):
        return "no plan", ""
    batch = {name: x.repeat(2, 1) if torch.is_tensor(x) else x for name, x in batches["plain"].items()}

    def error():
        model, _ = on_mesh(copy.deepcopy(plain), {axis: 2}, **{"microbatches": 2} if axis == "pp" else {})
        result = {"loss": backward(model, batch)} | gradients(model.model if axis == "pp" else model)
        expected = step(plain, batch)
        return _worst(result, {name: expected[name] for name in result} if axis == "pp" else expected)

    return _judge(plain, error)


def check_split_experts(kind):
    """On a ring of two gloo ranks, each with half of the experts."""
    plain, batches = family_model(kind)

    def error():
        model, _ = on_mesh(copy.deepcopy(plain), {"cp": 2}, expert_parallel=2)
        return _worst(step(model, batches["plain"]), step(plain, batches["plain"]))

    return _judge(plain, error)


def check_text_beside_images(kind, data_parallel):
    """On two replicas of one rank: first with no image at all, and then with one on the first replica only."""
    plain, batches = family_model(kind)

    def error():
        mesh = ringspan.init_mesh()
        model, errors = ringspan.parallelize(copy.deepcopy(plain), mesh, data_parallel), []
        for names in ("plain", "plain"), ("image" if "image" in batches else "plain", "plain"):
            both = [{key: _like(x, plain) for key, x in batches[name].items()} for name in names]
            results = [step(plain, batch) for batch in both]
            expected = mean([{name: 0 * x for name, x in results[0].items()} | result for result in results])
            mine = mesh.get_local_rank("dp")
            errors.append(_worst(step(model, both[mine]), expected | {"loss": results[mine]["loss"]}))
        return max(errors)

    return _judge(plain, error)


def _like(x, model):
    return x.to(model.dtype) if torch.is_tensor(x) and x.is_floating_point() else x


def _worst(result, expected):
    """Over all ranks, so that all come to one verdict."""
    odd = result.keys() ^ expected.keys()
    worst = (torch.inf, f"{min(odd)} has a gradient on one side only") if odd else relative_errors(result, expected)[0]
    everyone = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, worst)
    return max(everyone)


def _judge(plain, error):
    """As `verify` does, it runs a near miss again in fp64."""
    try:
        worst = error()
        if TOLERANCE < worst[0] < NEAR_MISS * TOLERANCE:
            to_float64(plain)
            with NoFloat32():
                worst = error()
    except ValueError as refusal:
        return "refused", str(refusal)
    return ("exact", "") if worst[0] <= TOLERANCE else ("WRONG", str(worst))
