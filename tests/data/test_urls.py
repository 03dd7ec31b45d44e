"""Corpora and caches in object storage, on a real S3 server."""

import gzip
import zipfile

import pytest

from ringspan.files import storage
from ringspan.training import PackedRows, tokenize
from ringspan.training.corpora import files, tokenizing
from ringspan.training.corpora.texts import read_texts
from tests.data.corpora import as_records, plain_ids, save, small_tokenizer, stored_ids
from tests.support.files import TEXTS
from tests.support.s3 import connect

DOCUMENTS = [text[:200] for text in TEXTS[:30]]


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield s3.new_bucket(tmp_path / "machine-1")
    assert not (tmp_path / "s3:").exists()


def put(url, folder, documents=DOCUMENTS):
    plain = save(folder / url.rpartition("/")[2].removesuffix(".gz").removesuffix(".zip"), as_records(documents))
    content = gzip.compress(plain.read_bytes()) if url.endswith(".gz") else plain.read_bytes()
    if url.endswith(".zip"):
        with zipfile.ZipFile(folder / "a.zip", "w") as archive:
            archive.write(plain, plain.name)
        content = (folder / "a.zip").read_bytes()
    storage.locate(url).write_bytes(content)
    return url


def test_every_format_is_read_from_a_url(bucket, tmp_path):
    for suffix in "jsonl", "json", "csv", "parquet", "arrow", "jsonl.gz", "parquet.gz", "tsv.zip":
        assert list(read_texts(put(f"{bucket}/my #1 [data]?.{suffix}", tmp_path))) == DOCUMENTS


def test_a_folder_and_a_glob_follow_the_same_rules(bucket, tmp_path):
    for name in "shard-10.jsonl", "shard-2.jsonl", "_temporary/shard-3.jsonl", "test/a.jsonl":
        put(f"{bucket}/corpus/{name}", tmp_path, [name])
    for url in f"{bucket}/corpus", f"{bucket}/corpus/", f"{bucket}/**/shard-*":
        assert list(read_texts(url)) == ["shard-2.jsonl", "shard-10.jsonl"]
    assert (
        list(read_texts(f"{bucket}/corpus", split="test")) == list(read_texts(bucket, split="test")) == ["test/a.jsonl"]
    )
    put(f"{bucket}/corpus/shard-2.jsonl.gz", tmp_path)
    with pytest.raises(ValueError, match=r"copies of each other: shard-2\.jsonl, shard-2\.jsonl\.gz"):
        list(read_texts(f"{bucket}/corpus"))
    for missing in f"{bucket}/corpus/*.csv", f"{bucket}/corp":
        with pytest.raises(ValueError, match=r"There is no data at s3://\S*, or no such bucket"):
            list(read_texts(missing))


def test_a_new_machine_finds_the_tokens_in_the_bucket(s3, bucket, tmp_path, monkeypatch):
    tokenizer, url = small_tokenizer(), put(f"{bucket}/a.jsonl", tmp_path)
    first = tokenize(url, tokenizer, f"{bucket}/tokens")
    assert stored_ids(first) == plain_ids(tokenizer, DOCUMENTS) and str(first.folder).startswith(f"{bucket}/tokens/a-")
    connect(s3.environment, tmp_path / "machine-2")
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "store", lambda *_: pytest.fail("it was tokenized again"))
        for path in url, str(first.folder):
            assert stored_ids(tokenize(path, small_tokenizer(), f"{bucket}/tokens")) == stored_ids(first)
    assert PackedRows.from_file(str(first.folder), None, 8).tokens[0].tolist() == stored_ids(first)[0][:8]
    put(url, tmp_path, DOCUMENTS[::-1])  # of the same size
    assert stored_ids(tokenize(url, tokenizer, f"{bucket}/tokens")) == stored_ids(first)[::-1]


@pytest.mark.parametrize(
    "suffix", ["csv.zip", *(pytest.param(each, marks=pytest.mark.slow) for each in ("jsonl", "jsonl.gz", "parquet"))]
)
def test_a_short_transfer_is_tried_again_and_then_reported(bucket, tmp_path, monkeypatch, suffix):
    url, failures = put(f"{bucket}/a.{suffix}", tmp_path), iter([True])
    fetch = (file := pytest.importorskip("s3fs").S3File)._fetch_range
    monkeypatch.setattr(files, "_REQUEST_BYTES", 1024)
    monkeypatch.setattr(file, "_fetch_range", lambda *args: fetch(*args)[: 0 if next(failures, False) else None])
    assert list(read_texts(url)) == DOCUMENTS
    failures = iter([True] * 100)
    monkeypatch.setattr(storage, "PATIENCE", 0)
    with pytest.raises(OSError, match=r"The transfer of s3://.* has failed"):
        list(read_texts(url))


@pytest.mark.slow
def test_the_tokenizing_goes_on_after_the_server_has_died(s3, bucket, tmp_path, monkeypatch, capsys):
    documents, tokenizer = [f"{number} {text}" for number in range(150) for text in DOCUMENTS], small_tokenizer()
    url, read = put(f"{bucket}/a.jsonl", tmp_path, documents), files._RemoteFile.readinto

    def die_near_the_end(self, buffer):
        if self.tell() > 700_000:
            s3.kill()
        return read(self, buffer)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"The transfer of s3://.* has failed"):
        patch.setattr(storage, "PATIENCE", 0)
        patch.setattr(files, "_REQUEST_BYTES", 1024)
        patch.setattr(files._RemoteFile, "readinto", die_near_the_end)
        tokenize(url, tokenizer, tmp_path / "cache")
    s3.start()
    assert stored_ids(tokenize(url, tokenizer, tmp_path / "cache")) == plain_ids(tokenizer, documents)
    assert "going on after" in capsys.readouterr().err
