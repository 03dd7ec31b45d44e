"""From bytes to lines."""

import pytest

from ringspan.training.corpora import decoding

# In UTF-16, U+0A0A and U+12800 hold the byte of a line feed. Only Unicode ends a line at U+2028.
LINES = ["Grüße \u0a0a\U00012800\u2028!\n", "\n", "世界\n"]
MARK = "\ufeff"


@pytest.mark.parametrize("block_bytes", [1, 5, 2**20])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "mark"), [("utf-8", ""), ("utf-8", MARK), ("utf-16le", MARK), ("utf-16be", MARK)])
def test_lines_are_the_same_however_they_are_saved(tmp_path, monkeypatch, encoding, mark, newline, block_bytes):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
    for lines in LINES, [*LINES, "no line end"], ["a"], []:
        (path := tmp_path / "a.txt").write_text(mark + "".join(lines), encoding, newline=newline)
        assert list(decoding.read_lines(path)) == lines


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a\r\ncafé\r\n".encode("cp1252"), 2),
        ("a\n\n世".encode()[:-1], 3),
        ("a\nb".encode("utf-16")[:-1], 2),
        ("a\nb".encode("utf-16le"), 1),
        ("a\nb".encode("utf-32"), 1),
    ],
    ids=["Windows-1252", "cut UTF-8", "cut UTF-16", "UTF-16 without a mark", "UTF-32"],
)
def test_other_bytes_are_refused_by_their_line(tmp_path, content, line):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt, line {line}: this is not UTF-8 text"):
        list(decoding.read_lines(path))
