"""The time and peak memory of `training.tokenize`, and how many cores it keeps busy. It needs Linux.

python -m benchmarks.tokenizing --megabytes 20 200
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import pyarrow.parquet
from transformers import AutoTokenizer

from benchmarks.resident import peak_bytes
from ringspan.training import tokenize

KINDS = "text", "jsonl", "parquet", "one-line.jsonl", "chat.jsonl"
_DOCUMENT = 4000  # characters


def write_corpus(path: Path, kind: str, size: int) -> None:
    """Python's documentation, over and over: as one text, as documents or chats, or as one JSON line."""
    once = "".join(topics.values())
    text = (once * (size // len(once) + 1))[:size]
    documents = [text[start : start + _DOCUMENT] for start in range(0, size, _DOCUMENT)]
    if kind == "text":
        path.write_text(text, "utf-8")
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), path, row_group_size=1000, use_dictionary=False)
    elif kind == "chat.jsonl":
        roles, step = ["user", "assistant"] * 4, _DOCUMENT // 8
        chats = ([{"role": r, "content": each[n * step :][:step]} for n, r in enumerate(roles)] for each in documents)
        path.write_text("".join(json.dumps({"text": chat}) + "\n" for chat in chats))
    else:
        lines = (json.dumps({"text": each}) + "\n" for each in (documents if kind == "jsonl" else [text]))
        path.write_text("".join(lines))


def measure(path: Path, name: str) -> str:
    """The memory is what the call adds to a process that holds the libraries and the tokenizer."""
    tokenizer, results = AutoTokenizer.from_pretrained(name), []
    before, started, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    peak = peak_bytes(lambda: results.append(tokenize(path, tokenizer, path.parent)))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    return f"{results[0].tokens:,} | {(peak - before) / 1e6:,.0f} MB | {seconds:.1f} | {cpu:.1f} | {cpu / seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args = parser.parse_args()
    print("| Corpus | Text | Tokens | Added peak memory | Seconds | CPU seconds | Busy cores |")
    print("|---|---|---|---|---|---|---|")
    for kind in args.kinds:
        for megabytes in args.megabytes:
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                write_corpus(path := Path(folder) / f"corpus.{kind}", kind, megabytes * 10**6)
                row = fresh.submit(measure, path, args.tokenizer).result()
            print(f"| {kind} | {megabytes} MB | {row} |", flush=True)


if __name__ == "__main__":
    main()
