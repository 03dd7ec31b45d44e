"""The token folder's mask and version."""

import pytest

from ringspan.training import Documents
from ringspan.training.token_folder import TokenWriter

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
