"""examples/finetune_video.py, on tiny models with real processors."""

import json
import re
import runpy

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

from ringspan_patches.verify.shrink import shrink
from tests.support.files import ROOT, free_port, run_python

pytestmark = pytest.mark.slow

MARKS = ["</s>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<|' + part.type + '_pad|>' }}{% endfor %}\n"


def llava_processor(tokenizer):
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    settings = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, image_token=MARKS[1], chat_template=TEMPLATE, **settings)


def qwen_processor(tokenizer):
    pytest.importorskip("torchvision", reason="transformers' video processors need it")
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)


def save_model(folder, kind, make_processor):
    bytes_only = ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([""], vocab_size=256 + len(MARKS), special_tokens=MARKS, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytes_only._tokenizer, eos_token=MARKS[0])
    make_processor(tokenizer).save_pretrained(folder)
    config = shrink(transformers.AutoConfig.for_model(kind))
    config.text_config.vocab_size, config.image_token_id, config.video_token_id = len(tokenizer), 1, 2
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


@pytest.mark.parametrize(("kind", "make_processor"), [("llava", llava_processor), ("qwen3_vl", qwen_processor)])
def test_it_learns_an_answer_and_saves_a_plain_model(tmp_path, kind, make_processor):
    save_model(tmp_path / "model", kind, make_processor)
    (tmp_path / "sunrise").mkdir()
    for number in range(10):
        Image.new("RGB", (64, 64), (25 * number, 10 * number, 0)).save(tmp_path / "sunrise" / f"{number:06}.png")
    data = tmp_path / "videos.jsonl"
    data.write_text(json.dumps({"frames": "sunrise", "question": "What happens?", "answer": "The sun rises."}))

    launch = "-m", "accelerate.commands.launch", "--config_file", "configs/torch.yaml", "--main_process_port"
    arguments = tmp_path / "model", data, "--steps", 5, "--lr", 0.003, "--output", tmp_path / "out"
    code, output = run_python(*launch, free_port(), "examples/finetune_video.py", *arguments)
    assert code == 0, output
    assert "runs the encoders" not in output and "deprecat" not in output.lower(), output

    example = runpy.run_path(str(ROOT / "examples/finetune_video.py"))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    batch = example["make_batch"](processor, example["read_videos"](data)[0], fps=2)
    assert processor.decode(batch["labels"][batch["labels"] >= 0]) == "The sun rises.</s>"
    load = transformers.AutoModelForImageTextToText.from_pretrained
    before, after = (load(tmp_path / name)(**batch).loss.item() for name in ("model", "out"))
    assert float(re.findall(r"step 1/5  loss ([\d.]+)", output)[0]) == pytest.approx(before, abs=1e-3)
    assert after < before - 1
