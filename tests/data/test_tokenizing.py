"""Tokenizing a file into a cache."""

import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from transformers import AutoTokenizer

from ringspan.training import tokenize
from ringspan.training.corpora import storing, windows
from tests.data.corpora import as_records, plain_ids, save, small_tokenizer, stored_ids
from tests.support.files import TEXTS, save_tiny_model
from tests.support.ranks import _context as processes


def test_text_is_tokenized_once(tmp_path):
    tokenizer, path = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path)), tmp_path / "my text.jsonl"
    path.write_bytes("".join(json.dumps({"text": text}) + "\r\n\r\n" for text in ("007", "день")).encode("utf-8-sig"))
    documents = tokenize(path, tokenizer, tmp_path / "cache")
    assert tokenizer.decode(documents.read([(0, documents.tokens)])) == "007</s>день</s>"
    assert documents.edges.tolist() == [0, 4, 13]
    assert tokenize(path, tokenizer, tmp_path / "cache").folder == documents.folder
    path.write_text("\n")
    with pytest.raises(ValueError, match=r"my text\.jsonl is empty: it has 0 documents"):
        tokenize(path, tokenizer, tmp_path / "cache")


def mixed_corpus(folder):
    """Its documents. With windows of 512 characters, half of them are in the one text file."""
    short, book = [text[:100] for text in TEXTS[:60]], "".join(TEXTS)[:12_000]
    save(folder / "1.jsonl", as_records(short))
    (folder / "2.txt").write_text(book, "utf-8")
    save(folder / "3.jsonl", as_records(short))
    return [*short, book, *short]


def watch(monkeypatch, at_each_batch):
    """Small batches, the progress saved after each piece, and a call with the windows before they are encoded."""
    encode_windows = windows.encode_windows
    for module, name, value in [
        (windows, "STRIDE", 512),
        (windows, "MARGIN", 64),
        (windows, "encode_windows", lambda tokenizer, batch: at_each_batch(batch) or encode_windows(tokenizer, batch)),
        (storing, "_SAVE_SECONDS", 0),
        (storing, "_REPORT_SECONDS", 0),
    ]:
        monkeypatch.setattr(module, name, value)


def tokenize_until_killed(folder, tokens):
    """It dies with tokens on disk that its record does not count."""
    watch(patch := pytest.MonkeyPatch(), lambda _: None)
    save_progress = storing._save

    def save_or_die(progress, writer, state):
        if writer.tokens > tokens:
            writer.sync()
            os.kill(os.getpid(), signal.SIGKILL)
        save_progress(progress, writer, state)

    patch.setattr(storing, "_save", save_or_die)
    tokenize(folder / "corpus/*", small_tokenizer(), folder / "cache")


# In the first file, twice in the book, and in the last file.
@pytest.mark.parametrize("shares", [[0.9], pytest.param([0.1, 0.5, 0.6, 0.9], marks=pytest.mark.slow)])
def test_it_goes_on_after_kill_9(tmp_path, monkeypatch, capsys, shares):
    texts, tokenizer, encoded = mixed_corpus(tmp_path / "corpus"), small_tokenizer(), []
    expected = plain_ids(tokenizer, texts)
    for share in shares:
        job = processes.Process(target=tokenize_until_killed, args=(tmp_path, share * sum(map(len, expected))))
        job.start()
        job.join()
        assert job.exitcode == -signal.SIGKILL
    watch(monkeypatch, encoded.extend)
    assert stored_ids(tokenize(tmp_path / "corpus/*", tokenizer, tmp_path / "cache")) == expected
    assert 0 < len(encoded) < 30
    assert len(list((tmp_path / "cache").iterdir())) == 1
    report = capsys.readouterr().err
    assert "going on after" in report and re.search(r"100% after [\d:]+, 120 documents", report)
    assert "done, 121 documents" in report and "\r" not in report


def test_it_goes_on_after_ctrl_c(tmp_path, monkeypatch):
    texts, tokenizer, encoded = mixed_corpus(tmp_path / "corpus"), small_tokenizer(), []

    def interrupt(batch):
        if batch[0].start > 6000:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch(patch, interrupt)
        patch.setattr(storing, "_SAVE_SECONDS", 1000)
        tokenize(tmp_path / "corpus/*", tokenizer, tmp_path / "cache")
    watch(monkeypatch, encoded.extend)
    assert stored_ids(tokenize(tmp_path / "corpus/*", tokenizer, tmp_path / "cache")) == plain_ids(tokenizer, texts)
    assert encoded[0].start > 5000


def test_every_core_encodes_at_the_same_time(tmp_path, monkeypatch):
    texts, tokenizer = mixed_corpus(tmp_path / "corpus"), small_tokenizer()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(5), raising=False)
    together, calls = threading.Barrier(5), iter(range(10**6))
    watch(monkeypatch, lambda _: next(calls) < 5 and together.wait(60) < 0)
    assert stored_ids(tokenize(tmp_path / "corpus/*", tokenizer, tmp_path / "cache")) == plain_ids(tokenizer, texts)


def test_two_jobs_may_share_a_cache(tmp_path, monkeypatch):
    texts, tokenizers, encoded = mixed_corpus(tmp_path / "corpus"), [small_tokenizer(), small_tokenizer()], []
    watch(monkeypatch, encoded.extend)
    with ThreadPoolExecutor(2) as jobs:
        results = list(jobs.map(lambda each: tokenize(tmp_path / "corpus/*", each, tmp_path / "cache"), tokenizers))
    assert list(map(stored_ids, results)) == [plain_ids(tokenizers[0], texts)] * 2
    assert len(encoded) < 2 * len(texts)


def tokenize_with_a_timeout(path, seconds, at_each_batch):
    tokenizer = small_tokenizer()
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=seconds))
    with pytest.MonkeyPatch.context() as patch:
        watch(patch, at_each_batch)
        return stored_ids(tokenize(path, tokenizer, path.parent / "cache"))


def take_five_seconds(_):
    time.sleep(5)


def check_an_error(path):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: there is no text"):
        tokenize(path, small_tokenizer(), path.parent / "cache")


@pytest.mark.slow
def test_the_other_ranks_wait_beyond_the_timeout(ranks, tmp_path):
    ranks(2, check_an_error, save(tmp_path / "a.jsonl", as_records(["One.", None])))
    assert not list((tmp_path / "cache").glob("a-*"))
    results = ranks(2, tokenize_with_a_timeout, save(tmp_path / "a.jsonl", as_records(["One."])), 3, take_five_seconds)
    assert results == [plain_ids(small_tokenizer(), ["One."])] * 2


def lose_rank_0(rank, path, how):
    dist.init_process_group("gloo", f"file://{path.parent}/store", world_size=2, rank=rank)
    with pytest.raises(RuntimeError):
        tokenize_with_a_timeout(path, 3, lambda _: os.kill(os.getpid(), how))


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_they_do_not_wait_for_a_dead_rank_0(tmp_path, how):
    path = save(tmp_path / "a.jsonl", as_records(["One."]))
    jobs = [processes.Process(target=lose_rank_0, args=(rank, path, how)) for rank in range(2)]
    try:
        for job in jobs:
            job.start()
        jobs[1].join(120)
        assert jobs[1].exitcode == 0
    finally:
        for job in jobs:
            job.kill()
            job.join()
