"""examples/video_lora.py and examples/summarize.py, as their docstrings start them."""

import re
from statistics import fmean

import pytest
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from tests.support.files import free_port, run_python

pytestmark = pytest.mark.slow


def launch(config, *arguments):
    code, output = run_python(
        "-m", "accelerate.commands.launch", "--config_file", config, "--main_process_port", free_port(), *arguments
    )
    assert code == 0, output
    assert "cp=2" in output and "PerformanceWarning" not in output and "deprecat" not in output.lower(), output
    return output


def test_the_video_lora_learns_and_is_saved(tmp_path):
    output = launch("configs/torch.yaml", "examples/video_lora.py", "--output", tmp_path)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    assert fmean(losses[-5:]) < 0.7 * fmean(losses[:5])
    adapter = load_file(tmp_path / "pytorch_lora_weights.safetensors")
    assert adapter["blocks.0.attn1.to_q.lora_B.weight"].shape == (96, 16)


def test_the_summaries_are_learned_and_saved(tmp_path):
    bytes_only = ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([""], vocab_size=257, special_tokens=["<pad>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bytes_only._tokenizer, pad_token="<pad>").save_pretrained(tmp_path / "t5")
    sizes = {"vocab_size": 257, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes)).save_pretrained(tmp_path / "t5")
    arguments = "--output_dir", tmp_path / "out", "--max_input_tokens", 256, "--learning_rate", 0.03
    output = launch("configs/ddp.yaml", "examples/summarize.py", tmp_path / "t5", *arguments)
    losses = list(map(float, re.findall(r"'loss': '?([\d.]+)", output)))
    assert losses[-1] < losses[0] - 0.5
    assert AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").config.d_model == 32
