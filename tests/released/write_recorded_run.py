"""How samples/recorded_run was made: the first steps of a run in three stages, and the losses of all of it.

In a checkout of 3ffd6b4: python PATH/write_recorded_run.py FOLDER
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from examples import pretrain
from ringspan import training

CONFIG = """
model: model
data: [{path: corpus, weight: 2}, {path: notes.jsonl, weight: 1}]
output: run
packing: whole
stages: [{steps: 4}, {steps: 2, seq_len: 64}, {steps: 2, packing: cut}]
seq_len: 48
rows: 2
warmup_steps: 1
lr: 5e-2
validation_tokens: 96
save_every: 2
keep: 4
bf16: false
"""


def save_inputs():
    """In the current folder. That version trained on the copy in the corpus too, and made a control token of </s>."""
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    LlamaConfig(**sizes, num_attention_heads=1, initializer_range=0.5).save_pretrained("model")
    words = Tokenizer(models.WordLevel({str(number): number for number in range(15)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("model")
    Path("corpus").mkdir()
    for name, step in ("corpus/part.jsonl", 1), ("corpus/part.jsonl.bak", 1), ("notes.jsonl", 4):
        texts = (" ".join(str((n + step * place**2) % 15) for place in range(5 + n * 7 % 30)) for n in range(20))
        Path(name).write_text("".join(json.dumps({"text": f"{text} </s> 1"}) + "\n" for text in texts))
    Path("config.yaml").write_text(CONFIG)


def main(sample):
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        save_inputs()
        pretrain.main(training.read_settings(pretrain.Settings, "config.yaml"))
        shutil.copytree("run/checkpoints/step-00000002", sample / "checkpoints/step-00000002")
        shutil.copytree("run/tokens", sample / "tokens")
        losses = [event.value for event in EventAccumulator("run/logs").Reload().Scalars("loss")]
        (sample / "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
