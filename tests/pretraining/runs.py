"""Small runs of examples/pretrain.py with its shipped config, and what they leave."""

import json
from contextlib import redirect_stdout
from io import StringIO

import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import pretrain
from ringspan import training
from tests.pretraining.models import CONFIGS
from tests.support.files import ROOT, TEXTS, save_tiny_model

CONFIG = ROOT / "configs/pretrain.yaml"
SMALL = "seq_len=96 rows=4 steps=8 warmup_steps=2 lr=1e-2 validation_tokens=384 validate_every=4 save_every=2"


def small_run(folder, name=None):
    """Save a tiny model and some tokens, and return the arguments that train on them."""
    save_tiny_model(folder)
    if name:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(CONFIGS[name]()).save_pretrained(folder)
    return [f"model={folder}", f"data={save_tokens(folder, 'tokens', TEXTS[:6])}", "bf16=false", *SMALL.split()]


def save_tokens(model, name, texts):
    tokenizer = AutoTokenizer.from_pretrained(model)
    paragraphs = [part for text in texts for part in text.split("\n\n") if part.strip()]
    return training.Documents.write(model / name, ([*ids, 0] for ids in tokenizer(paragraphs).input_ids)).folder


def run(arguments, output, *changes, config=CONFIG):
    """Returns what this rank has printed."""
    with redirect_stdout(StringIO()) as printed:
        pretrain.main(training.read_settings(pretrain.Settings, config, [*arguments, f"output={output}", *changes]))
    return printed.getvalue()


def logged(output, name="loss", logs="logs"):
    return torch.tensor([event.value for event in EventAccumulator(str(output / logs)).Reload().Scalars(name)])


def exported(output, folder="model"):
    return load_file(output / folder / "model.safetensors")


def exported_config(output):
    return json.loads((output / "model/config.json").read_text())


def status(output):
    return json.loads((output / "status.json").read_text())["state"]
