"""The same documents give the same tokens, however they are stored."""

import bz2
import gzip
import json
import lzma
import re
import zipfile
from functools import partial

import datasets
import pyarrow
import pytest

from ringspan.training import PackedRows, tokenize
from ringspan.training.corpora import decoding
from ringspan.training.corpora.texts import read_texts
from tests.data.corpora import as_records, plain_ids, save, small_tokenizer, stored_ids
from tests.support.files import TEXTS

GUESSED = ["2024-01-02", "007", "1.50", "NA", "null", "None", "nan", "true", "1e5", "[1, 2]", '{"a": 1}']
AWKWARD = [' "Hi," she said; no. ', "a\nb\r\nc\rd\n\n", "\ttab\\", "Grüße\u2028世界😀", "#x", "long " * 30_000]
DOCUMENTS = GUESSED + AWKWARD + [text[:300] for text in TEXTS[:33]]
FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "arrow"]
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(pyarrow.compress, codec="zstd", asbytes=True),
    "lz4": partial(pyarrow.compress, codec="lz4", asbytes=True),
}


def texts(path, **options):
    return list(read_texts(path, **options))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_tokens(tmp_path, format):
    tokenizer, path = small_tokenizer(), save(tmp_path / f"my [data]::*.{format}", as_records([*DOCUMENTS, " ", ""]))
    expected = plain_ids(tokenizer, DOCUMENTS)
    assert stored_ids(tokenize(path, tokenizer, tmp_path / "cache")) == expected
    end_to_end = [token for ids in expected for token in ids]
    assert PackedRows.from_file(path, tokenizer, len(end_to_end)).tokens.tolist() == [end_to_end]


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_that_looks_typed_stays_text(tmp_path, format):
    for column in ["2024-01-02", "2024-01-03"], ["007", "1.50"], ["NA", "null"], ["True", "false"]:
        assert texts(save(tmp_path / f"a.{format}", as_records(column))) == column


@pytest.mark.parametrize("format", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_and_other_columns_do_not_matter(tmp_path, format, encoding):
    records = [{"text": text, "x": [1, "a", None, {"b": []}][number % 4]} for number, text in enumerate(DOCUMENTS * 3)]
    assert texts(save(tmp_path / f"a.{format}", records, encoding=encoding)) == DOCUMENTS * 3


@pytest.mark.parametrize("compression", COMPRESS)
def test_compressed_files(tmp_path, compression):
    (tmp_path / "a.txt").write_text("One.\nTwo.")
    for plain in tmp_path / "a.txt", *(save(tmp_path / f"a.{each}", as_records(GUESSED)) for each in FORMATS):
        (path := tmp_path / f"{plain.name}.{compression}").write_bytes(COMPRESS[compression](plain.read_bytes()))
        assert texts(path) == (["One.\nTwo."] if plain.suffix == ".txt" else GUESSED)
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(ValueError, match=f"{path.name} is damaged or cut short"):
            texts(path)


def test_a_long_zstd_window_is_named_as_the_cause(tmp_path):
    header, block = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]), b"\x09\x00\x00a"  # a window of 2**31, and "a"
    (path := tmp_path / "a.txt.zst").write_bytes(header + block)
    with pytest.raises(ValueError, match=r"window above 128 MB.*zstd -d --long=31"):
        texts(path)


def test_a_zip_file_holds_one_file(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "export.zip", "w") as archive:
        archive.writestr("a.csv", "text\nOne.\n")
    assert texts(path) == ["One."]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "text\nTwo.\n")
    with pytest.raises(ValueError, match="archive of 2 files"):
        texts(path)


@pytest.mark.parametrize(
    "content",
    [
        "id;text\r\n1;One, two.\r\n2;Three\r\n",
        'My corpus,\n\n id , text \n1,"One, two."\n\n,\n2,Three',
        'ID, TEXT\n1, "One, two."\n2, Three\n',
        'sep=,\ntext\n"One, two."\nThree\n',
        'My corpus, 2024\nid,text\n1,"One, two."\n2,Three',
        'Exported,2024-01-02\nby me, for you, today\nid,text\n1,"One, two."\n2,Three',
        "id|text\r1|One, two.\r2|Three\r",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content, newline="")
    assert texts(path) == ["One, two.", "Three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\nOne, two.\n", "line 2: it has 2 cells"),
        (b'id,text\n1,"a\nb"\n2\n', "line 4: it has 1 cells"),
        (b'text\na\n"Hi" she said\n', "line 3: .*expected"),
        (b'text\na\n"open\nb\n', "line 3: unexpected end"),
        (b"text\n" + b"a\n" * 30 + b"caf\xe9\n", "line 32: this is not UTF-8"),
        (b"kind,body\ntext,a\nimage,b\n", "no column 'text'.*kind,body"),
        (b"1,a\n2,text\n3,b\n", "no column 'text'"),
        (b"text,text\na,b\n", "several columns"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(tmp_path, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.csv.*{message}"):
        texts(path)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_bad_typed_table_is_refused(tmp_path, format):
    path = tmp_path / f"a.{format}"
    for records, message in (as_records(["a", None]), "row 2: .* holds null"), ([{"body": "a"}], r"are \['body'\]"):
        with pytest.raises(ValueError, match=message):
            texts(save(path, records))
    path.write_text("Not a table.")
    with pytest.raises(ValueError, match=f"is no {format} file"):
        texts(path)


@pytest.mark.parametrize("block_bytes", [1, 7])
def test_a_json_array_is_read_a_little_at_a_time(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
    records = [{"x": [-1.5e-7, None, False, -float("inf")], "text": text} for text in AWKWARD[:-1]]
    path = save(tmp_path / "a.json", records)
    assert texts(path) == AWKWARD[:-1]
    for content in '[\n{"text": "a"}\n{}]', '[\n{"text": "a"},\n]', '[\n{"text": "a"}\n', '[\n{"text": "a"}]\n[]':
        path.write_text(content)
        with pytest.raises(ValueError, match=r"line 3: .* one JSON array"):
            texts(path)


@pytest.mark.parametrize(
    "name", ["a.jsonl.00", "a.JSONL-00001", "a.jsonlab", "a.jsonl.txt", "a.ndjson.bak", "a.json_1"]
)
def test_a_suffix_anywhere_in_the_name_tells_the_format(tmp_path, name):
    path = save(tmp_path / name, as_records(GUESSED), "jsonl")
    assert texts(path) == GUESSED
    assert texts(path, format="text") == [path.read_text()]


def test_a_file_is_prose_only_if_its_suffix_or_the_format_says_so(tmp_path):
    for format in "jsonl", "json", "parquet", "arrow":
        with pytest.raises(ValueError, match="State its format"):
            texts(path := save(tmp_path / "shard-00", as_records(GUESSED), format))
        assert texts(path, format=format) == GUESSED
    for name in "book", "code.py", "p_csv.gz":
        (tmp_path / name).write_bytes(gzip.compress(b"text\nProse.") if name.endswith("gz") else b"text\nProse.")
        with pytest.raises(ValueError, match=r"has no suffix of a format\. State its format"):
            texts(tmp_path / name)
        assert texts(tmp_path / name, format="text") == ["text\nProse."]
    assert texts(tmp_path / "p_csv.gz", format="csv") == ["Prose."]
    assert texts((tmp_path / "code.py").rename(tmp_path / "paper.pdf.txt")) == ["text\nProse."]
    assert texts(save(tmp_path / "export.tab", as_records(GUESSED), "tsv")) == GUESSED
    for name in "a.c000.gz.parquet", "a.parquet.gzip":  # as Spark and pandas name them
        assert texts(save(tmp_path / name, as_records(GUESSED), "parquet")) == GUESSED
    with pytest.raises(ValueError, match=r"is a \.tar file"):
        texts((tmp_path / "book").rename(tmp_path / "a.jsonl.tar"))
    with pytest.raises(ValueError, match="There is no format 'excel'"):
        texts(path, format="excel")


def test_a_folder_or_a_glob_of_shards(tmp_path):
    for number in range(12):
        save(tmp_path / "sub" / f"shard-{number}.jsonl", as_records(DOCUMENTS[number : number + 1]))
    save(tmp_path / "sub/_temporary/0/shard-1.jsonl", as_records(DOCUMENTS[1:2]))
    for name in "README.md", "README_zh.md", "LICENSE.txt", "sub/_SUCCESS", ".gitattributes", "sub/._shard-1.json":
        (tmp_path / name).write_text("Not data.")
    (tmp_path / "sub/loop").symlink_to(tmp_path / "sub")
    tokenizer = small_tokenizer()
    first = tokenize(tmp_path, tokenizer, tmp_path / "cache")
    assert stored_ids(first) == plain_ids(tokenizer, DOCUMENTS[:12])
    assert tokenize(tmp_path, tokenizer, tmp_path / "cache").folder == first.folder  # though the cache is inside
    (tmp_path / "sub/loop").unlink()
    assert texts(tmp_path / "*") == texts(tmp_path / "**/shard-*") == texts(tmp_path / "**") == DOCUMENTS[:12]
    assert texts(tmp_path / "sub/*1.jsonl") == DOCUMENTS[1:12:10]
    (tmp_path / "sub/shard-11.jsonl").unlink()
    (tmp_path / "cover.png").write_bytes(b"\0")
    assert stored_ids(tokenize(tmp_path, tokenizer, tmp_path / "cache")) == plain_ids(tokenizer, DOCUMENTS[:11])


@pytest.mark.parametrize(
    "other",
    [
        *(f"part.jsonl{end}" for end in (".bak", "~", ".gz", ".00", ".1")),
        *("part.parquet", "part (1).jsonl", "part - Copy.jsonl", "part.old.jsonl", "#part.jsonl#"),
        *("backup/part.jsonl", "export/part.csv", "more.jsonl.part", "more", "more.pdf", "README_FIRST.txt"),
    ],
)
def test_an_ambiguous_folder_or_glob_is_refused_with_its_files(tmp_path, other):
    for name in "part.jsonl", other:
        save(tmp_path / name, as_records(["One."]), "jsonl")
    for path in tmp_path, tmp_path / "*":
        with pytest.raises(ValueError, match=f" has .*: .*{re.escape(other)}"):
            texts(path)


def test_a_stated_format_does_not_excuse_a_copy(tmp_path):
    (tmp_path / "part.gz").write_bytes(
        gzip.compress(save(tmp_path / "part", as_records(["One."]), "jsonl").read_bytes())
    )
    with pytest.raises(ValueError, match=r"copies of each other: part, part\.gz"):
        texts(tmp_path, format="jsonl")


def test_links_to_one_file_are_refused(tmp_path):
    (tmp_path / "latest.jsonl").symlink_to(save(tmp_path / "a.jsonl", as_records(["One."])))
    with pytest.raises(ValueError, match=r"links to the same file: a\.jsonl, latest\.jsonl"):
        texts(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["a.jsonl.1", "a.jsonl.2", "a.jsonl.10"],
        ["a.jsonlaa", "a.jsonlab"],
        ["a.00.json", "a.01.jsonl"],
        ["a (1).jsonl", "a (2).jsonl"],
        ["de/part.jsonl", "en/part.jsonl"],
    ],
)
def test_shards_are_no_copies(tmp_path, names):
    for name in names:
        save(tmp_path / name, as_records([name]), "jsonl")
    assert texts(tmp_path) == names


def test_several_formats_need_a_choice_or_a_glob(tmp_path):
    save(tmp_path / "a.jsonl", as_records(["One."]))
    (tmp_path / "notes.txt").write_text("Two.")
    with pytest.raises(ValueError, match=r"several formats: a\.jsonl, notes\.txt"):
        texts(tmp_path)
    assert texts(tmp_path, format="jsonl") == ["One."]
    assert texts(tmp_path / "*") == ["One.", "Two."]


def test_the_splits_of_a_folder(tmp_path):
    for name in "data/train-00000-of-00001.jsonl", "extra.jsonl", "valid/a.jsonl", "c4-test.00.parquet":
        save(tmp_path / name, as_records([name]))
    assert texts(tmp_path) == ["data/train-00000-of-00001.jsonl", "extra.jsonl"]
    assert texts(tmp_path, split="validation") == texts(tmp_path / "valid") == ["valid/a.jsonl"]
    assert texts(tmp_path, split="test") == ["c4-test.00.parquet"]
    with pytest.raises(ValueError, match="no split 'tset'"):
        texts(tmp_path, split="tset")
    with pytest.raises(ValueError, match="no split 'test'"):  # or the test would run on the training data
        texts(tmp_path / "extra.jsonl", split="test")
    (books := tmp_path / "books").mkdir()
    for name in "emma.txt", "the-acid-test.txt":
        (books / name).write_text(name)
    assert texts(books) == ["emma.txt", "the-acid-test.txt"]


def test_a_missing_relative_path_names_the_folder_that_was_searched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"^There is no data at a.jsonl in the working folder {tmp_path}"):
        texts("a.jsonl")


def test_a_folder_from_save_to_disk(tmp_path):
    train, held = (datasets.Dataset.from_list(as_records(each)) for each in (DOCUMENTS, ["Held out."]))
    datasets.DatasetDict(train=train, held=held).save_to_disk(tmp_path, num_shards={"train": 3, "held": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "cached"})
    assert texts(tmp_path) == texts(tmp_path / "train") == DOCUMENTS
    assert texts(tmp_path, split="held") == ["Held out."]


def test_a_data_set_on_the_hub(tmp_path, monkeypatch):
    """A copy of one stands in for it."""
    for subset, documents in ("en", DOCUMENTS), ("de", ["Grüße"]):
        save(tmp_path / f"copy/{subset}/a.parquet", as_records(documents))
    configs = [{"config_name": name, "data_files": [{"split": "dev", "path": f"{name}/*"}]} for name in ("en", "de")]
    (tmp_path / "copy/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    load = partial(datasets.load_dataset, cache_dir=str(tmp_path / "hf"))
    hub = {"someone/books": str(tmp_path / "copy")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: load(hub.get(name, name), *a, **k))
    monkeypatch.chdir(tmp_path)
    tokenizer = small_tokenizer()
    run = partial(tokenize, tokenizer=tokenizer, cache="cache", split="dev")
    assert stored_ids(run("someone/books", subset="en")) == plain_ids(tokenizer, DOCUMENTS)
    for name in "hf://datasets/someone/books", "copy":
        assert stored_ids(run(name, subset="de")) == plain_ids(tokenizer, ["Grüße"])
    with pytest.raises(ValueError, match=f"There is no data at someone/boks in the working folder {tmp_path}"):
        run("someone/boks")

    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("the Hub was asked"))
    assert stored_ids(run("someone/books", subset="en")) == plain_ids(tokenizer, DOCUMENTS)
    for mistyped in "books", "data/books.jsonl", "copy/fr", "./a/b", "/a/b", "copy/*.csv", "a/b/c":
        with pytest.raises(ValueError, match=r"There is no data at .*\. Give a file"):
            run(mistyped)
