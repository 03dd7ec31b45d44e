"""`ringspan.verify` on the user's own objects."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import ringspan
from tests.model.test_own_code import WithValueHead, subclassed
from tests.model.test_probe import Counts, with_layer
from tests.support.models import padded_batch, plain_batch, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(The result is exact, but|sees only)")


def test_a_subclass_is_compared_and_printed(capsys):
    outcome = ringspan.verify(subclassed(WithValueHead), plain_batch() | {"returns": torch.randn(1, 40)}, cp=3)
    assert outcome and {"loss", "value.weight"} < {name for _, name in outcome.errors}
    assert capsys.readouterr().out.endswith(f"{outcome}\n")  # DeepSpeed prints a line when it is first imported


def test_the_model_is_left_as_it_was():
    model = get_peft_model(with_layer(Counts), LoraConfig(target_modules="all-linear", lora_dropout=0.5))
    model = model.bfloat16().eval()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    assert ringspan.verify(model, plain_batch())
    assert torch.get_rng_state().equal(random_state)
    assert [(type(m), m.training) for m in model.modules()] == [(type(m), m.training) for m in before.modules()]
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_loss_from_token_logprobs():
    def preference(model, batch):
        chosen, rejected = ringspan.token_logprobs(model, **batch).sum(1)
        return -torch.nn.functional.logsigmoid(0.01 * (chosen - rejected))

    assert ringspan.verify(tiny_model(), padded_batch([37, 22], "right"), preference)


def test_a_loss_that_reads_a_shard_is_a_mismatch():
    def from_a_layer(model, batch):
        taken = []
        with model.model.layers[0].register_forward_hook(ringspan.declare(lambda _, __, hidden: taken.append(hidden))):
            return model(**batch).loss + taken[-1][:, -1].square().mean()

    outcome = ringspan.verify(tiny_model(), plain_batch(), from_a_layer)
    assert not outcome and outcome.refusal is None and "MISMATCH" in str(outcome)


def test_a_refusal_is_returned():
    outcome = ringspan.verify(tiny_model(), plain_batch() | {"output_attentions": True})
    assert not outcome and "output_attentions" in outcome.refusal


def test_bad_input():
    model, batch = tiny_model(), plain_batch()
    with pytest.raises(ValueError, match="cp must be a whole number"):
        ringspan.verify(model, batch, cp=0)
    with pytest.raises(ValueError, match="Put labels into the batch"):
        ringspan.verify(model, {"input_ids": batch["input_ids"]})
    with pytest.raises(ValueError, match="reached the original model"):
        ringspan.verify(model, batch, lambda _, batch: model(**batch).loss)
    assert all(weight.grad is None for weight in model.parameters())


def test_torch_compile_still_compiles_afterwards():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda *_: None)
    with torch.compiler.set_stance("default"):
        assert ringspan.verify(model, plain_batch())
        assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 1
