"""The option `outputs`, against the untouched model."""

import copy
import time
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, kl_div, mse_loss
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    LlamaForCausalLM,
)
from transformers.modeling_outputs import CausalLMOutput

import ringspan
from ringspan import RingError, UnsupportedError
from ringspan.comm import collectives
from ringspan.sharded import ShardedTensor, all_plain, spread
from ringspan_patches.model import decide
from ringspan_patches.model.head import alone
from tests.model.test_own_code import Distilled, WithLaterTerms, WithValueHead, subclassed
from tests.support.breadth import slow
from tests.support.models import (
    TINY,
    VOCABULARY,
    assert_exact,
    assert_same,
    on_ring,
    packed_batch,
    padded_batch,
    plain_batch,
    step,
    tiny_model,
)
from tests.support.watching import tokens_in_linear_layers

pytestmark = pytest.mark.filterwarnings("error:.*(cannot run on a rank's own tokens|runs the head on the full)")
BATCHES = {"one row": plain_batch(), "packed": packed_batch([29, 1, 9]), "padded": padded_batch([11, 40, 23], "left")}


@pytest.fixture
def widest_gather(monkeypatch):
    """A function that gives the most numbers for each token in any gather of more than a few tokens."""
    widths, gather = [0], collectives.gather_tokens

    def watched(local, places, total, transport):
        widths.append(local.shape[1:].numel() * (total > 8))
        return gather(local, places, total, transport)

    for module in collectives, spread:
        monkeypatch.setattr(module, "gather_tokens", watched)
    return lambda: max(widths)


def hand_written_loss(batch):
    inputs = {name: x for name, x in batch.items() if name != "labels"}

    def loss(model):
        logits = model(**inputs).logits[:, :-1].float()
        return cross_entropy(logits.reshape(-1, VOCABULARY), batch["labels"][:, 1:].reshape(-1), label_smoothing=0.1)

    return loss


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("kind", "cp"), [("llama", 3), slow("gemma2", 4)])
def test_a_hand_written_loss(kind, cp, batch, widest_gather):
    assert_exact(tiny_model(kind), hand_written_loss(BATCHES[batch]), cp, outputs="sharded")
    assert widest_gather() == 0


def test_more_ranks_than_tokens_and_lora_on_the_head():
    adapters = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    assert_exact(get_peft_model(tiny_model(), adapters), hand_written_loss(plain_batch(1, 3)), 4, outputs="sharded")


def test_subclasses_need_no_change(widest_gather):
    batch = BATCHES["padded"]
    assert_exact(
        subclassed(WithValueHead), batch | {"returns": torch.linspace(0, 1, 120).view(3, 40)}, 2, outputs="sharded"
    )
    teacher = torch.randn(1, 40, VOCABULARY).softmax(-1)
    assert_exact(subclassed(Distilled), plain_batch() | {"teacher": teacher}, 2, outputs="sharded")
    model = subclassed(WithLaterTerms)
    model.z_loss = model.second_token = 0.3
    assert_exact(model, plain_batch(), 2, outputs="sharded")
    assert widest_gather() <= 1


def test_a_teacher_with_a_longer_prompt_and_one_in_a_keyword(widest_gather):
    batch = plain_batch(2, 30)
    longer = torch.cat([plain_batch(2, 17, seed=1)["input_ids"], batch["input_ids"]], dim=1)

    def loss(model):
        with torch.no_grad():
            teacher = model(input_ids=longer, output_hidden_states=True)
        student = model(
            **batch, teacher=teacher.logits[:, 17:].softmax(-1), output_hidden_states=True, output_logits=True
        )
        return student.loss + mse_loss(student.hidden_states[1], teacher.hidden_states[1][:, -30:])

    assert_exact(subclassed(Distilled), loss, 3, outputs="sharded")
    assert widest_gather() == 0


class ThinksTwice(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.bridge = torch.nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, input_ids, labels, attention_mask=None):
        thoughts = self.model(input_ids, attention_mask).last_hidden_state
        logits = self.lm_head(self.model(None, attention_mask, inputs_embeds=self.bridge(thoughts)).last_hidden_state)
        return CausalLMOutput(cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))


@pytest.mark.parametrize(
    ("outputs", "batch"), [("whole", "one row"), ("sharded", "padded"), slow("sharded", "one row")]
)
def test_a_second_pass_through_the_decoder(outputs, batch, widest_gather):
    with pytest.warns(UserWarning, match="runs the head on the full") if outputs == "whole" else nullcontext():
        assert_exact(subclassed(ThinksTwice), BATCHES[batch], 3, outputs=outputs)
    assert widest_gather() == (0 if outputs == "sharded" else TINY["hidden_size"])


@pytest.mark.parametrize("outputs", ["whole", "sharded"])
def test_the_last_hidden_states_are_on_the_way_to_the_logits(outputs):
    def gradient(model):
        result = model(
            **plain_batch(), output_hidden_states=True, **{"output_logits": True} if hasattr(model, "_ringspan") else {}
        )
        return all_plain(torch.autograd.grad(result.loss, result.hidden_states[-1]))

    torch.testing.assert_close(on_ring(tiny_model(), 2, gradient, outputs=outputs), [gradient(tiny_model())] * 2)


def test_a_loss_on_skipped_padding_is_refused():
    def loss(model):
        inputs = {name: BATCHES["padded"][name] for name in ("input_ids", "attention_mask")}
        return model(**inputs).logits.logsumexp(-1).mean()

    def refuses(model):
        with pytest.raises(UnsupportedError, match="depends on outputs at padding"):
            step(model, loss)
        return True

    assert all(on_ring(tiny_model(), 2, refuses, outputs="sharded", skip_padding=True))


@pytest.mark.parametrize("batch", ["one row", "padded"])
@pytest.mark.parametrize("kind", ["mixtral", slow("qwen3_moe"), slow("gpt_oss")])
def test_a_routers_loss_comes_from_sums(kind, batch, widest_gather):
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    model = tiny_model(kind, output_router_logits=True, router_aux_loss_coef=1.0, **experts)
    assert_exact(model, BATCHES[batch], 2, outputs="sharded")
    assert widest_gather() == 0


@pytest.mark.parametrize(
    ("kind", "auto", "labels"),
    [
        ("llama", AutoModelForSequenceClassification, {"labels": torch.tensor([0, 1, 1])}),
        ("bert", AutoModelForSequenceClassification, {"labels": torch.tensor([0, 1, 1])}),
        slow("modernbert", AutoModelForSequenceClassification, {"labels": torch.tensor([0, 1, 1])}),
        ("qwen3", AutoModelForTokenClassification, {"labels": torch.arange(120).view(3, 40) % 2}),
        slow(
            "llama", AutoModelForQuestionAnswering, dict.fromkeys(["start_positions", "end_positions"], torch.arange(3))
        ),
    ],
)
def test_a_classifier_gathers_no_hidden_states_by_default(kind, auto, labels, widest_gather):
    no_dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"], 0.0)
    model = tiny_model(kind, auto, **no_dropout | ({"classifier_pooling": "mean"} if kind == "modernbert" else {}))
    batch = (
        padded_batch([11, 40, 23], "right") if auto is AutoModelForSequenceClassification else plain_batch(3)
    ) | labels
    batch = {name: x for name, x in batch.items() if name != "labels" or "labels" in labels}
    assert_exact(model, batch, 2)
    assert widest_gather() < TINY["hidden_size"]
    assert on_ring(model, 2, lambda sharded: type(sharded(**batch)[1])) == [torch.Tensor] * 2


def kind_of_logits(model):
    return type(model(input_ids=plain_batch()["input_ids"]).logits)


def test_the_default_is_whole_unless_that_cannot_fit(monkeypatch):
    assert on_ring(tiny_model(), 2, kind_of_logits) == [torch.Tensor] * 2
    monkeypatch.setattr(alone, "LARGE_LOGITS", 0)
    assert on_ring(tiny_model(), 2, kind_of_logits, outputs="whole") == [torch.Tensor] * 2
    with pytest.warns(UserWarning, match='With outputs="sharded"'):
        assert on_ring(tiny_model(), 2, kind_of_logits) == [torch.Tensor] * 2
    monkeypatch.setattr(decide, "memory_of", lambda device: 40 * VOCABULARY)
    assert on_ring(tiny_model(), 2, kind_of_logits) == [ShardedTensor] * 2


def test_a_hook_on_one_rank_keeps_a_trainers_outputs_whole():
    def kinds(model):
        with model._ringspan.called_with(takes_sharded_outputs=True):
            before = kind_of_logits(model)
            if model._ringspan.transport.rank == 1:
                model.lm_head.register_forward_hook(lambda *_: None)
            return before, kind_of_logits(model)

    assert on_ring(tiny_model(), 2, kinds) == [(ShardedTensor, torch.Tensor)] * 2


def check_real_ranks(data_parallel, tp=1, tied=False, compiled=False):
    plain = tiny_model(tie_word_embeddings=tied)
    model = ringspan.parallelize(
        copy.deepcopy(plain), ringspan.init_mesh(cp=2, tp=tp), data_parallel, outputs="sharded"
    )
    teacher = ringspan.parallelize(tiny_model(num_hidden_layers=1), ringspan.init_mesh(cp=2), None, outputs="sharded")
    batch = BATCHES["padded"]
    inputs, mask = {name: batch[name] for name in ("input_ids", "attention_mask")}, batch["attention_mask"]

    def distil(student, teacher):
        with torch.no_grad():
            target = teacher(**inputs).logits.softmax(-1)
        logits = student(**inputs).logits
        logits /= 2
        return (kl_div(logits.log_softmax(-1), target, reduction="none").sum(-1) * mask).sum() / mask.sum()

    call = torch.compile(model, backend="eager") if compiled else model
    with tokens_in_linear_layers(VOCABULARY) if not compiled and tp == 1 else nullcontext([0]) as tokens:
        result = step(model, lambda _: distil(call, teacher))
    assert max(tokens) <= 0.55 * mask.numel()
    assert_same(result, step(plain, lambda student: distil(student, tiny_model(num_hidden_layers=1))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "settings"),
    [(2, ("fsdp", 1, True)), (2, ("ddp",)), (4, ("fsdp", 2)), (2, ("ddp", 1, False, True))],
)
def test_distillation_on_real_ranks(ranks, world, settings):
    ranks(world, check_real_ranks, *settings)


def print_on_one_rank(others_go_on):
    model = ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2), "ddp", outputs="sharded", timeout=2)
    logits = model(input_ids=plain_batch()["input_ids"]).logits
    with (
        pytest.raises(RingError, match="only some ranks read a sharded tensor"),
        warnings.catch_warnings(action="ignore"),
    ):
        if dist.get_rank() == 0:
            print(logits)
        elif others_go_on:
            model(**plain_batch())
        else:
            time.sleep(3)
            raise RingError("only some ranks read a sharded tensor, and this one never heard of it")


def test_printing_on_one_rank_is_an_error_on_all(ranks):
    ranks(2, print_on_one_rank, True)


@pytest.mark.slow
def test_printing_on_one_rank_says_so_after_the_timeout_too(fresh_ranks):
    with pytest.raises(AssertionError, match="NCCL would hang"):  # the recorder's verdict; the ranks' own checks passed
        fresh_ranks(2, print_on_one_rank, False)
