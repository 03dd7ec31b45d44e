"""Local paths and URLs behave alike, and a failed request is not taken for a missing file."""

import threading
from pathlib import Path

import pytest

from ringspan.files import atomic, storage


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    if request.param == "local":
        return storage.locate(f"file://{tmp_path}")
    return storage.locate(request.getfixturevalue("s3").new_bucket(tmp_path)) / "a run [1]"


def test_files_are_written_listed_moved_and_deleted(root):
    for name in "one/a", "one/deep/b*", "one-more/c":
        storage.make_folder((root / name).parent)
        atomic.write(root / name, name.encode())
    assert storage.files_under(root / "one") == {"a": 5, "deep/b*": 11}
    storage.move(root / "one", root / "two")
    assert storage.read(root / "two/deep/b*") == b"one/deep/b*"
    assert storage.exists(root / "two/a") and storage.exists(root / "two") and not storage.exists(root / "one")
    for _ in "there", "gone":
        storage.delete(root / "two")
    assert storage.files_under(root) == {"one-more/c": 10}


def test_files_go_up_and_down(s3, tmp_path):
    url, file = storage.locate(s3.new_bucket(tmp_path)) / "a [1]", tmp_path / "b [2]"
    file.write_text("text")
    storage.upload(file, url)
    storage.download(url, copy := storage.cache_of(url) / "c [3]")
    assert copy.read_text() == "text" and copy.is_relative_to(tmp_path)


def test_an_outage_is_waited_out_and_then_reported(s3, tmp_path, monkeypatch):
    file = storage.locate(s3.new_bucket(tmp_path)) / "file"
    atomic.write(file, b"kept")
    monkeypatch.setattr(file.fs, "retries", 1)
    s3.kill()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="so it is given up"):
        patch.setattr(storage, "PATIENCE", 0)
        storage.exists(file)
    (starting := threading.Timer(0.2, s3.start)).start()
    assert storage.read(file) == b"kept"
    starting.join()


def test_an_unknown_scheme_is_no_local_folder():
    with pytest.raises(ValueError, match="no client for nowhere://bucket"):
        storage.locate("nowhere://bucket/run")
    with pytest.raises(ValueError, match="lost a slash"):
        storage.locate(Path("s3://bucket/run"))
