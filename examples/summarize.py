"""Teach an encoder-decoder to summarize long texts, with the stock Seq2SeqTrainer. Only `enable` knows of the ring.

accelerate launch --config_file configs/ddp.yaml examples/summarize.py google-t5/t5-small --output_dir outputs/summaries

Without --data, it learns to give the titles of the longest pages of Python's own documentation. With it, each line of
that JSON Lines file has a "text" and a "summary". The other arguments are those of Seq2SeqTrainingArguments.
"""

from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import ringspan
from ringspan.training import StopOnDivergence

ringspan.enable()

parser = HfArgumentParser(Seq2SeqTrainingArguments, description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--data", help="a JSON Lines file")
parser.add_argument("--max_input_tokens", type=int, default=2048, help="longer texts are cut")
parser.set_defaults(per_device_train_batch_size=1, num_train_epochs=1, logging_steps=1, learning_rate=3e-4)
parser.set_defaults(use_cpu=not torch.cuda.is_available())
args, task = parser.parse_args_into_dataclasses()

if task.data:
    pairs = Dataset.from_json(task.data)
else:
    pages = (page.partition("\n") for page in sorted(set(topics.values()), key=len)[-8:])
    pairs = Dataset.from_list([{"text": text, "summary": title} for title, _, text in pages])

tokenizer = AutoTokenizer.from_pretrained(task.model)
model = AutoModelForSeq2SeqLM.from_pretrained(task.model, use_safetensors=True)


def tokenize(pair: dict[str, str]) -> dict[str, list[int]]:
    source = tokenizer(f"summarize: {pair['text']}", truncation=True, max_length=task.max_input_tokens)
    return {**source, "labels": tokenizer(text_target=pair["summary"])["input_ids"]}


trainer = Seq2SeqTrainer(
    model,
    args,
    DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=pairs.map(tokenize, remove_columns=pairs.column_names),
    processing_class=tokenizer,
    callbacks=[StopOnDivergence()],
)
trainer.train()
trainer.save_model()
