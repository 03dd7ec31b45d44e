"""How samples/run was made: half of a run of examples/pretrain.py, and the losses of all of it.

In a checkout of version 0.1.0: python PATH/write_run.py FOLDER
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, PreTrainedTokenizerFast

from examples import pretrain
from ringspan import training

# That version let YaRN replace Llama 3.1's own scaling, and a run that it began so must go on so.
SETTINGS = [
    *("seq_len=48", "rows=2", "steps=6", "warmup_steps=1", "lr=5e-2"),
    *("validation_tokens=96", "save_every=3", "bf16=false"),
    "rope_scaling={rope_type: yarn, factor: 4.0}",
]


def save_inputs(folder):
    """Returns the arguments that name them."""
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e2}
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = LlamaConfig(
        **sizes,
        num_attention_heads=1,
        initializer_range=0.5,
        max_position_embeddings=256,
        rope_parameters=rope | {"original_max_position_embeddings": 16},
    )
    config.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a"))).save_pretrained(folder)
    documents = ([(number + place * place) % 16 for place in range(5 + number * 7 % 40)] for number in range(60))
    return [f"model={folder}", f"data={training.Documents.write(folder / 'tokens', documents).folder}"]


def main(sample):
    with tempfile.TemporaryDirectory() as name:
        arguments = [*save_inputs(Path(name)), *SETTINGS, f"output={name}"]
        pretrain.main(training.read_settings(pretrain.Settings, "configs/pretrain.yaml", arguments))
        shutil.copytree(f"{name}/checkpoints/step-00000003", sample / "checkpoints/step-00000003")
        shutil.copy("configs/pretrain.yaml", sample)
        losses = [event.value for event in EventAccumulator(f"{name}/logs").Reload().Scalars("loss")]
        (sample / "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
