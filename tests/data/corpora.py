"""Writing the same records in each format, and reading tokens back."""

import csv
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.files import TEXTS


def small_tokenizer(special_tokens=()):
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS[:5], vocab_size=500, special_tokens=["</s>", *special_tokens], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="</s>")


def save(path, records, format=None, encoding="utf-8", **csv_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    match format or path.suffix[1:]:
        case "jsonl":
            path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding)
        case "json":
            path.write_text(json.dumps(records, indent=1), encoding)
        case "csv" | "tsv" as kind:
            with path.open("w", encoding=encoding, newline="") as file:
                options = {"delimiter": "\t" if kind == "tsv" else ","} | csv_options
                writer = csv.DictWriter(file, list(records[0]), **options)
                writer.writeheader()
                writer.writerows(records)
        case "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=20)
        case "arrow":
            pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), path)
    return path


def as_records(texts):
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def stored_ids(documents):
    return [ids.tolist() for ids in documents.read([(0, documents.tokens)]).split(documents.edges.diff().tolist())]


def plain_ids(tokenizer, texts):
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [tokenizer(text).input_ids + end for text in texts]
