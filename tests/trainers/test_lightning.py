"""RingStrategy beside the same job under Lightning's own DDP, with one rank for each ring."""

import os
import random
import subprocess
import sys
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import AutoModel

from ringspan import UnsupportedError
from ringspan.lightning import RingStrategy
from tests.support.files import ROOT
from tests.support.models import VOCABULARY, assert_same, tiny_model, whole

slow = pytest.mark.slow
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
SETTINGS = [(2, "fsdp"), (2, "ddp"), ("dynamic", "fsdp"), ("dynamic", "ddp")]


def samples(count):
    """One long sample among short ones, so that "dynamic" has work to move."""
    generator = torch.Generator().manual_seed(count)
    return [torch.randint(3, VOCABULARY, (12 + i if i else 90,), generator=generator) for i in range(count)]


class Collator:
    """With `crop`, it draws from a generator that differs between the ranks of a ring."""

    def __init__(self, crop=False, cp=1):
        self.random = random.Random(dist.get_rank() % cp) if crop else None

    def __call__(self, rows):
        ids = pad_sequence([row[self.random.randrange(5) :] if self.random else row for row in rows], True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def loader(count=8, cp=1, crop=False, **settings):
    return DataLoader(samples(count), 2, collate_fn=Collator(crop, 1 if cp == "dynamic" else cp), **settings)


class Tokens(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the tokens in each backward of an MLP's activation. A hook would take the model off its fast path."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.silu_backward.default:
            self.counts.append(args[0].shape[:-1].numel())
        return function(*args, **kwargs or {})


def module_class(package="lightning.pytorch"):
    import peft
    import torchmetrics

    class Module(import_module(package).LightningModule):
        def __init__(self, kind="plain"):
            super().__init__()
            self.save_hyperparameters({"kind": kind})
            self.kind, self.model, self.seen = kind, None, {}
            self.automatic_optimization = kind != "manual"
            self.tokens = torchmetrics.SumMetric()
            if kind != "lora":
                self.configure_model()

        def configure_model(self):
            if self.model is not None:
                return
            self.model = tiny_model(tie_word_embeddings=self.kind == "head")
            width = self.model.config.hidden_size
            if self.kind == "lora":
                config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
                self.model = peft.get_peft_model(self.model, config)
            if self.kind == "two":
                self.teacher = tiny_model(num_hidden_layers=1).requires_grad_(False)
            if self.kind in ("head", "two", "manual"):
                torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # all must get rank 0's
                self.head, self.unused = nn.Linear(width, 3), nn.Linear(2, 2)
                self.scale = nn.Parameter(torch.rand(3))

        def forward(self, **batch):
            return self.model(**batch)

        def loss(self, batch):
            if not hasattr(self, "head"):
                return self.model(**batch).loss
            outputs = (self if self.kind == "head" else self.model)(**batch, output_hidden_states=True)
            loss = outputs.loss + (self.head(outputs.hidden_states[-1][:, 3]) * self.scale).square().mean()
            if self.kind == "two":
                with torch.no_grad():
                    target = self.teacher(input_ids=batch["input_ids"], use_cache=False).logits
                loss = loss + (outputs.logits - target)[:, :5].square().mean()
            return loss

        def training_step(self, batch):
            loss = self.loss(batch)
            self.log("train", loss, sync_dist=True, on_step=False, on_epoch=True, batch_size=2)
            self.seen[f"losses {self.global_step}"] = self.all_gather(loss.detach())
            if self.kind == "manual":
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.manual_backward(self.loss(batch))
                self.optimizers().step()
            return loss

        def on_before_optimizer_step(self, optimizer):
            if self.kind == "plain":
                self.seen |= import_module(f"{package}.utilities").grad_norm(self, 2)

        def validation_step(self, batch):
            tokens = batch["attention_mask"].sum().float()
            self.log("mean", self.loss(batch), sync_dist=True, batch_size=2)
            self.log("sum", tokens, sync_dist=True, reduce_fx="sum", batch_size=2)
            self.tokens.update(tokens)
            self.log("metric", self.tokens)

        test_step = validation_step

        def predict_step(self, batch):
            return self.model(input_ids=batch["input_ids"], use_cache=False).logits[:, 4]

        def configure_optimizers(self):
            trainer, trained = self.trainer, [weight for weight in self.parameters() if weight.requires_grad]
            steps = trainer.estimated_stepping_batches
            self.seen["counts"] = torch.tensor([steps, trainer.world_size, trainer.global_rank + 1.0])
            optimizer = torch.optim.SGD(trained, 0.05 * trainer.world_size, momentum=0.9)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Module


def launched():
    """As under torchrun, and on a process group that has started."""
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    return dist.get_world_size()


@pytest.fixture
def job(ranks):
    def run(world, function, *args, **kwargs):
        return ranks(world, _restoring_the_environment, function, args, kwargs)

    return run


def _restoring_the_environment(function, args, kwargs):
    with patch.dict(os.environ):
        return function(*args, **kwargs)


def make_trainer(cp, data_parallel, package="lightning.pytorch", **settings):
    strategy = RingStrategy(cp, data_parallel) if cp else "ddp_find_unused_parameters_true"
    settings = {"max_epochs": 2, "enable_checkpointing": False, "num_sanity_val_steps": 1} | QUIET | settings
    return import_module(package).Trainer(strategy=strategy, devices=launched(), **settings)


def weights_of(module):
    return {name: whole(weight).detach().clone() for name, weight in module.named_parameters()}


def fit(cp, data_parallel, kind="plain", package="lightning.pytorch", **settings):
    module, trainer = module_class(package)(kind), make_trainer(cp, data_parallel, package, **settings)
    result = {
        f"before {name}": torch.tensor(x) for name, x in trainer.validate(module, loader(4), verbose=False)[0].items()
    }
    with Tokens() as tokens:
        trainer.fit(module, loader(cp=cp or 1, crop=True), loader(4))
    result |= module.seen | dict(trainer.callback_metrics) | weights_of(module)
    result |= {f"test {name}": torch.tensor(x) for name, x in trainer.test(module, loader(4), verbose=False)[0].items()}
    result["predictions"] = torch.cat(trainer.predict(module, loader(4)))
    return result, max(tokens.counts)


def compare(job, function, cp, data_parallel, *args, world=2, tolerance=1e-5, padded=False, **kwargs):
    size = 1 if cp == "dynamic" else cp
    expected = job(world // size, function, None, None, *args, **kwargs)
    results = job(world, function, cp, data_parallel, *args, **kwargs)
    for rank, (result, _) in enumerate(results):
        assert result.keys() == expected[rank // size][0].keys()
        assert_same(result, expected[rank // size][0], tolerance)
    # Skipping the padding alone would leave 0.57 of the tokens. "dynamic" computes it for a head, and under FSDP2.
    share = 0.7 if cp == "dynamic" and (padded or data_parallel == "fsdp") else 0.55
    assert 0 < max(tokens for _, tokens in results) < share * max(tokens for _, tokens in expected)


def test_a_fit_equals_one_process(job):
    compare(job, fit, 2, "fsdp", max_epochs=1)


@slow
@pytest.mark.parametrize("kind", ["plain", "head", "two", "lora", "manual"])
@pytest.mark.parametrize(("cp", "data_parallel"), SETTINGS)
def test_modules(job, cp, data_parallel, kind):
    compare(job, fit, cp, data_parallel, kind, max_epochs=1, padded=kind not in ("plain", "lora"))


@slow
@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp"])
def test_two_rings_with_accumulation_and_clipping(job, data_parallel):
    compare(job, fit, 2, data_parallel, "head", world=4, accumulate_grad_batches=2, gradient_clip_val=0.5)


@slow
def test_the_other_package_with_clipping_by_value(job):
    clipping = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    compare(job, fit, 2, "fsdp", "plain", "pytorch_lightning", max_epochs=1, **clipping)


def bf16_losses(cp, data_parallel):
    module = module_class()("head")
    dtypes = []
    module.head.register_forward_hook(lambda _, args, output: dtypes.append(output.dtype))
    with Tokens() as tokens:
        make_trainer(cp, data_parallel, precision="bf16-mixed", max_steps=2).fit(module, loader())
    assert set(dtypes) == {torch.bfloat16} and module.head.weight.dtype == torch.float32
    return module.seen, max(tokens.counts)


@slow
@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp"])
def test_bf16_mixed(job, data_parallel):
    compare(job, bf16_losses, 2, data_parallel, tolerance=2 * torch.finfo(torch.bfloat16).eps)


def fit_with_checkpoints(cp, data_parallel, folder, resume=None):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(folder, "{epoch}", monitor="mean", save_top_k=-1)
    module, trainer = (
        module_class()("head"),
        make_trainer(cp, data_parallel, enable_checkpointing=True, callbacks=saver),
    )
    trainer.fit(module, loader(), loader(4), ckpt_path=resume)
    trainer.save_checkpoint(f"{folder}/end.ckpt")
    module.model.save_pretrained(f"{folder}/model")
    result = weights_of(module)
    loaded = trainer.test(module, loader(4), ckpt_path=resume or f"{folder}/epoch=0.ckpt", verbose=False)
    return result | {"loaded": torch.tensor(loaded[0]["mean"])}


@slow
@pytest.mark.parametrize(("cp", "data_parallel"), SETTINGS[:3])
def test_checkpoints_are_those_of_a_plain_job(job, tmp_path, cp, data_parallel):
    plain, ring, resumed = (tmp_path / name for name in ("plain", "ring", "resumed"))
    expected = job(2 if cp == "dynamic" else 1, fit_with_checkpoints, None, None, plain)[0]
    assert_same(job(2, fit_with_checkpoints, cp, data_parallel, ring)[0], expected)
    assert_same(job(2, fit_with_checkpoints, cp, data_parallel, resumed, ring / "epoch=0.ckpt")[0], expected)
    del expected["loaded"]
    module = module_class().load_from_checkpoint(ring / "end.ckpt")
    assert_same(weights_of(module), expected)
    assert_same(weights_of(type(module.model).from_pretrained(ring / "model")), weights_of(module.model))
    ours, theirs = (torch.load(folder / "end.ckpt") for folder in (ring, plain))
    assert (
        len({ours["state_dict"][f"model.{name}.weight"].data_ptr() for name in ("lm_head", "model.embed_tokens")}) == 1
    )
    momenta = (
        {number: each["momentum_buffer"] for number, each in saved["optimizer_states"][0]["state"].items()}
        for saved in (ours, theirs)
    )
    assert_same(*momenta)


def fabric_loop(cp, data_parallel, folder, package="lightning.fabric"):
    import torchmetrics

    strategy = RingStrategy(cp, data_parallel) if cp else "ddp"
    fabric = import_module(package).Fabric(accelerator="cpu", strategy=strategy, devices=launched())
    fabric.launch()
    path, result, metric = f"{folder}/{cp}.ckpt", {}, torchmetrics.SumMetric()

    def start():
        model = tiny_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05 * fabric.world_size, momentum=0.9)
        return fabric.setup(model, optimizer)

    model, optimizer = start()
    batches = fabric.setup_dataloaders(loader(cp=cp or 1, crop=True))
    with Tokens() as tokens:
        for epoch in range(2):
            for step, batch in enumerate(batches):
                with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                    fabric.backward(loss := model(**batch).loss)
                metric.update(loss.detach())
                result[f"losses {epoch} {step}"] = fabric.all_gather(loss.detach())
                result[f"sum {epoch} {step}"] = fabric.all_reduce(loss.detach().clone(), reduce_op="sum")
                if step % 2:
                    result[f"norm {epoch} {step}"] = fabric.clip_gradients(model, optimizer, max_norm=0.5)
                    optimizer.step()
                    optimizer.zero_grad()
            fabric.save(path, {"model": model, "optimizer": optimizer})
            model, optimizer = start()
            fabric.load(path, {"model": model, "optimizer": optimizer})
    with fabric.rank_zero_first():
        assert os.path.exists(f"{path}.first") == (dist.get_rank() > 0)
        if dist.get_rank() == 0:
            open(f"{path}.first", "w").close()
    assert fabric.is_global_zero == (dist.get_rank() == 0)
    last = fabric.broadcast(fabric.global_rank, src=fabric.world_size - 1)
    result |= {"metric": metric.compute(), "counts": torch.tensor([len(batches), last + 1.0])}
    saved = {f"saved {name}": weight for name, weight in torch.load(path)["model"].items()}
    return result | saved | weights_of(model.module), max(tokens.counts)


@slow
@pytest.mark.parametrize(("cp", "data_parallel"), SETTINGS)
def test_fabric(job, tmp_path, cp, data_parallel):
    compare(job, fabric_loop, cp, data_parallel, tmp_path)


@slow
def test_fabric_from_the_other_package_on_two_rings(job, tmp_path):
    compare(job, fabric_loop, 2, "fsdp", tmp_path, "lightning_fabric", world=4)


def fabric_with_a_separate_head(cp, data_parallel):
    from lightning import Fabric

    strategy = RingStrategy(cp, data_parallel) if cp else "ddp"
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=launched(), precision="bf16-mixed")
    fabric.launch()
    model = tiny_model()
    head = nn.Linear(model.config.hidden_size, 1)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.01)
    model, head = fabric.setup_module(model), fabric.setup_module(head)
    optimizer, result = fabric.setup_optimizers(optimizer), {}
    with Tokens() as tokens:
        for step, batch in enumerate(fabric.setup_dataloaders(loader())):
            outputs = model(**batch, output_hidden_states=True)
            fabric.backward(loss := outputs.loss + head(outputs.hidden_states[-1][:, 3]).square().mean())
            assert outputs.logits.dtype == torch.float32
            assert not cp or outputs.logits._result is None  # Fabric's hook and cast have not computed them
            optimizer.step()
            optimizer.zero_grad()
            result[f"loss {step}"] = loss.detach()
    return result, max(tokens.counts)


@slow
@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp"])
def test_fabric_in_bf16_mixed_with_a_separate_head(job, data_parallel):
    compare(job, fabric_with_a_separate_head, 2, data_parallel, tolerance=2 * torch.finfo(torch.bfloat16).eps)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(6))


def fit_an_encoder_twice(cp, data_parallel):
    """No decoder, a head with dropout, ranks with their own seeds, a stream, and activation checkpointing."""
    from lightning import LightningModule

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            self.encoder = tiny_model("bert", AutoModel, "sdpa", hidden_act="silu", **rates)
            self.encoder.gradient_checkpointing_enable()
            self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(self.encoder.config.hidden_size, 3))

        def on_train_start(self):
            torch.manual_seed(dist.get_rank())

        def training_step(self, batch):
            hidden = self.encoder(batch["input_ids"], batch["attention_mask"]).last_hidden_state
            return self.head(hidden[:, 0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    module = Classifier()
    with Tokens() as tokens:
        for _ in range(2):
            make_trainer(cp, data_parallel, max_epochs=1).fit(module, DataLoader(Stream(), 2, collate_fn=Collator()))
    return weights_of(module), max(tokens.counts)


@slow
@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp"])
def test_an_encoder(job, data_parallel):
    compare(job, fit_an_encoder_twice, 2, data_parallel)


class SplitByRank(IterableDataset):
    def __iter__(self):
        return iter(samples(6)[dist.get_rank() :: 2])


def refusals():
    from lightning.pytorch.callbacks import WeightAveraging

    import ringspan

    Module = module_class()
    with pytest.raises(UnsupportedError, match="splits the data 2 ways"):
        make_trainer(2, "ddp").fit(Module(), loader(sampler=DistributedSampler(range(8))))
    with pytest.raises(UnsupportedError, match="data could be lost"):
        make_trainer(2, "ddp", max_steps=3).fit(Module(), DataLoader(SplitByRank(), collate_fn=loader().collate_fn))
    with pytest.raises(ValueError, match="cp=4 must divide"):
        make_trainer(4, "ddp").fit(Module(), loader())
    with pytest.raises(UnsupportedError, match="different numbers of batches"):
        make_trainer("dynamic", "fsdp").predict(Module(), loader(5))
    with pytest.raises(UnsupportedError, match="copies the module"):
        make_trainer(2, "fsdp", callbacks=WeightAveraging()).fit(Module(), loader())
    module = Module()
    ringspan.parallelize(module.model, ringspan.init_mesh(cp=2))
    with pytest.raises(UnsupportedError, match="already on a ring"):
        make_trainer(2, "fsdp").fit(module, loader())
    module = Module()
    module.model.model.norm.requires_grad_(False)
    module.on_train_start = module.requires_grad_
    with pytest.raises(UnsupportedError, match="became trainable"):
        make_trainer(2, "fsdp").fit(module, loader())


@slow
def test_refusals(job):
    for wrong, message in (
        ({"cp": 0}, "cp must"),
        ({"data_parallel": None}, "data_parallel"),
        ({"ofload": 1}, "offload"),
    ):
        with pytest.raises(ValueError, match=message):
            RingStrategy(**{"cp": 2} | wrong)
    job(2, refusals)


def plain_weights():
    module = module_class()()
    make_trainer(None, None).fit(module, loader())
    return weights_of(module)


@slow
@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"]]
)
def test_launchers(job, tmp_path, launcher):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    subprocess.run(
        [sys.executable, *launcher, __file__, tmp_path / "end.ckpt"], env=environment, check=True, timeout=240
    )
    assert_same(torch.load(tmp_path / "end.ckpt")["state_dict"], job(1, plain_weights)[0])


if __name__ == "__main__":
    from lightning import Trainer

    script = Trainer(strategy=RingStrategy(cp=2), devices=2, max_epochs=2, enable_checkpointing=False, **QUIET)
    script.fit(module_class()(), loader())
    script.save_checkpoint(sys.argv[1])
