"""The token folder: its mask, version and checksums, on disk and at a URL."""

import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ringspan.files import storage
from ringspan.training import Documents, PackedStream
from ringspan.training.tokens.token_folder import TokenWriter, is_token_folder, is_whole, upload
from tests.training.streams import Replica, corpus, lognormal, read_steps

IDS, MASKS = [[5, 6, 7], [], [8, 9]], [[False, True, False], [], [False, True]]


@pytest.fixture
def masked(tmp_path):
    return Documents.write(tmp_path / "masked", IDS, masks=MASKS)


def test_a_mask_is_read_like_the_tokens(masked):
    assert masked.edges.tolist() == [0, 3, 5]
    for documents in Documents.open(masked.folder), Documents(masked.folder, masked.edges), *masked.hold_out(1):
        assert documents.has_mask
        assert documents.read([(3, 2), (1, 2)]).tolist() == [8, 9, 6, 7]
        assert documents.read_mask([(3, 2), (1, 2)]).tolist() == [False, True, True, False]


def test_without_a_mask_all_tokens_are_targets(tmp_path):
    documents = Documents.write(tmp_path / "plain", IDS)
    assert not documents.has_mask
    assert documents.read_mask([(3, 2), (0, 1)]).tolist() == [True] * 3


def test_masked_tokens_never_open_without_their_mask(masked):
    assert not (masked.folder / "tokens.int32").exists()  # which is all that the first release looks for
    (masked.folder / "format.json").unlink()
    (masked.folder / "mask.uint8").write_bytes(b"\1")
    with pytest.raises(ValueError, match=r"damaged: it needs a mask\.uint8"):
        Documents.open(masked.folder)
    (masked.folder / "mask.uint8").unlink()
    with pytest.raises(ValueError, match=r"damaged: it needs a mask\.uint8"):
        Documents.open(masked.folder)


@pytest.mark.parametrize(("text", "message"), [('{"format": 3}', "format 3.*Upgrade ringspan"), ("{", "damaged")])
def test_an_unknown_format_is_refused(masked, text, message):
    (masked.folder / "format.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Documents.open(masked.folder)


@pytest.mark.parametrize("masks", [MASKS[:2], [[True], [], [True, True]]])
def test_masks_must_fit(tmp_path, masks):
    with pytest.raises(ValueError, match=r"shorter|its mask has 1"):
        Documents.write(tmp_path / "tokens", IDS, masks=masks)
    assert not list(tmp_path.iterdir())


def test_a_writer_goes_on_in_the_middle_of_a_document(tmp_path):
    with TokenWriter(tmp_path / "tokens", masked=False) as writer:
        for ids in [1, 2], [3, 4], [0, 0, 0]:
            writer.append(ids)
            writer.end_document()
    with TokenWriter(tmp_path / "tokens", masked=False, tokens=3, documents=1) as writer:
        writer.append([7])
        writer.end_document()
        writer.publish()
    documents = Documents.open(tmp_path / "tokens")
    assert (documents.edges.tolist(), documents.read([(0, 4)]).tolist()) == ([0, 2, 4], [1, 2, 3, 7])


def checksum(edges):
    return zlib.crc32(edges.numpy().data)


def without_checksums(folder):
    for path in [*folder.glob("*.crc32"), folder / "format.json"]:
        path.unlink()
    return Documents.open(folder)


@pytest.mark.parametrize("kind", ["checked", "unchecked", "in memory"])
def test_parts_have_the_edges_and_checksums_of_a_plain_tensor(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("ringspan.training.tokens.edges.CHUNK", 256)
    lengths = lognormal(3072, 3, 1.0)
    documents, all_edges = corpus(tmp_path / "a", lengths), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    if kind != "checked":
        documents = without_checksums(documents.folder) if kind == "unchecked" else Documents(tmp_path, all_edges)
    parts = [(documents, all_edges)]
    for cut in 1, all_edges[1], all_edges[512], all_edges[512] + 1, all_edges[1023], 7777, all_edges[-1] - 1:
        for whole, edges in parts[:3]:  # parts of parts too
            if edges[0] < (cut := torch.as_tensor(cut).view(1)) < edges[-1]:
                expected = torch.cat([edges[edges < cut], cut]), torch.cat([cut, edges[edges > cut]])
                parts += zip(whole.hold_out(int(edges[-1] - cut)), expected, strict=True)
    for part, edges in parts:
        assert part.edges_checksum == checksum(edges) and part.edges.equal(edges) and part.count == len(edges) - 1
        assert part.spans(part.count // 2, 700).equal(edges[part.count // 2 :][:701])
        for count in 3, 3000:
            some = torch.randint(part.count, [count])
            assert part.index.locate(some.numpy()).tolist() == [edges[some].tolist(), edges.diff()[some].tolist()]


@pytest.mark.parametrize("packing", ["cut", "whole"])
@pytest.mark.parametrize("is_target", [None, lambda ids: ids % 3 > 0], ids=["plain", "masked"])
def test_stretches_without_targets_change_only_labels_and_their_count(tmp_path, packing, is_target):
    documents = corpus(tmp_path / "tokens", lognormal(30, 9, 0.7), 0, is_target)
    spans = [(40, 30), (0, 2), (50, 5), (65, 10), (75, 1), (100, 0), (120, 1), (documents.tokens - 25, 90)]
    hidden = torch.cat([torch.arange(start, start + length) for start, length in spans])
    fewer = documents.without_targets(spans[:3]).without_targets(spans[3:]).hold_out(9)[0]
    steps, state = read_steps(fewer, 8, 4, 16, dp=2, packing=packing)
    plain_steps, plain_state = read_steps(documents.hold_out(9)[0], 8, 4, 16, dp=2, packing=packing)
    assert state == plain_state
    for step, plain_step in zip(steps, plain_steps, strict=True):
        for batch, plain in zip(step, plain_step, strict=True):
            assert batch["input_ids"].equal(plain["input_ids"])
            assert batch["labels"].equal(plain["labels"].masked_fill(torch.isin(plain["labels"], hidden), -100))
            assert batch["num_items_in_batch"] == (sum((each["labels"] != -100).sum() for each in step) / 2 or 1)


def flip_a_bit(file, offset):
    """As a bad disk would, with no new time of change."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[offset] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def large(folder):
    """Each of its files has several blocks."""
    return corpus(folder, [9] * 1600, 0, lambda ids: ids % 3 > 0)


@pytest.mark.parametrize("name", ["masked-tokens.int32", "edges.int64", "mask.uint8"])
def test_a_flipped_bit_is_noticed_before_it_is_in_a_batch(tmp_path, name):
    folder = large(tmp_path / "tokens").folder
    for packing in "cut", "whole":
        expected = [batch for (batch,) in read_steps(Documents.open(folder), 4, 1, 4000, packing=packing)[0]]
        for file, offset in (name, 0), (name, 5000), (name, -1), (f"{name}.crc32", 5), (f"{name}.crc32", -1):
            flip_a_bit(folder / file, offset)
            with pytest.raises(ValueError, match=f"{name} is damaged.*tokenize the text again"):
                stream = PackedStream(Documents.open(folder), Replica(), 1, 4000, packing=packing)
                for batch, right in zip(stream, expected, strict=False):
                    assert batch["labels"].equal(right["labels"]) and batch["input_ids"].equal(right["input_ids"])
            flip_a_bit(folder / file, offset)


def test_lost_checksums_and_a_replaced_folder_are_noticed(tmp_path):
    documents = Documents.write(tmp_path / "tokens", [[1, 2]])
    shutil.rmtree(documents.folder)
    Documents.write(documents.folder, [[1, 3]])
    with pytest.raises(ValueError, match="changed since it was opened"):
        documents.read([(0, 2)])
    (documents.folder / "tokens.int32.crc32").unlink()
    with pytest.raises(ValueError, match=r"tokens\.int32\.crc32 is missing"):
        Documents.open(documents.folder)


@pytest.mark.parametrize("kept", [0, 1, 1024, 1500, 2048, 3000])
@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_resumed_writer_has_the_checksums_of_an_unbroken_one(tmp_path, kept, has_checksums):
    with TokenWriter(tmp_path / "resumed", masked=False) as writer:
        writer.append([*range(kept), *[0] * (3000 - kept)])
        writer.sync()
    for path in () if has_checksums else tmp_path.glob("*/*.crc32"):
        path.unlink()
    with TokenWriter(tmp_path / "resumed", masked=False, tokens=kept) as writer:
        writer.append(range(kept, 5000))
        writer.end_document()
        writer.publish()
    for path in Documents.write(tmp_path / "unbroken", [range(5000)]).folder.iterdir():
        assert path.read_bytes() == (tmp_path / "resumed" / path.name).read_bytes()


@pytest.fixture
def url(s3, tmp_path):
    return f"{s3.new_bucket(tmp_path / 'first machine')}/my tokens"


@pytest.fixture
def downloads(monkeypatch):
    names, download = [], storage.download
    monkeypatch.setattr(storage, "download", lambda url, file: (names.append(url.name), download(url, file)))
    return names


def all_tokens(url):
    documents = Documents.open(url)
    return documents.read([(0, documents.tokens)]).tolist()


def test_a_url_is_fetched_once_on_each_machine_and_never_stale(url, tmp_path, monkeypatch, downloads):
    assert not is_token_folder(url) and not is_whole(url)
    assert str(Documents.write(url, IDS, masks=MASKS).folder) == url and not downloads
    with pytest.raises(FileExistsError):
        Documents.write(url, IDS)
    monkeypatch.setenv("RINGSPAN_CACHE", str(tmp_path / "second machine"))
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(all_tokens, [url] * 3)) == [[5, 6, 7, 8, 9]] * 3 and len(downloads) == 7
    for ids in [1, 2], [1, 3]:
        with monkeypatch.context() as patch:
            patch.setenv("RINGSPAN_CACHE", str(tmp_path / "third machine"))
            downloads.clear()
            upload(Documents.write(tmp_path / str(ids), [ids]).folder, url)
            assert all_tokens(url) == ids and not downloads
        assert all_tokens(url) == ids and not Documents.open(url).has_mask


def test_an_interrupted_upload_is_not_whole(url, masked, monkeypatch):
    def fail_at_the_last(file, target, upload=storage.upload):
        if len(storage.files_under(target.parent)) == 6:
            raise OSError("The network is down.")
        upload(file, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="network"):
        patch.setattr(storage, "upload", fail_at_the_last)
        upload(masked.folder, url)
    assert is_token_folder(url) and not is_whole(url)
    with pytest.raises(ValueError, match=f"{url} has no"):
        Documents.open(url)
    assert Documents.write(url, IDS).tokens == 5 and is_whole(url)


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_named(url):
    tokens, copy = list(range(large(url).tokens)), storage.cache_of(storage.locate(url))
    for name, offset in ("masked-tokens.int32", 5000), ("masked-tokens.int32.crc32", 0), ("format.json", 0):
        flip_a_bit(copy / name, offset)
        assert all_tokens(url) == tokens
    (copy / "mask.uint8").write_bytes(b"")
    assert all_tokens(url) == tokens
    flip_a_bit(copy / "masked-tokens.int32", 5000)
    storage.upload(copy / "masked-tokens.int32", storage.locate(url) / "masked-tokens.int32")
    with pytest.raises(ValueError, match=rf"{url}/masked-tokens\.int32 is damaged"):
        all_tokens(url)
