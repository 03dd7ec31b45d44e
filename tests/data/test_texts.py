"""Text and JSON Lines files."""

import json

import pytest

from ringspan_patches.data.texts import read_texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    texts = ["Grüße,\n世界\u2028!", "2024-01-02"]
    lines = "\n\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    (tmp_path / "a.jsonl").write_text(lines + "\n \n", encoding, newline=newline)
    (tmp_path / "a.txt").write_text(texts[0], encoding, newline=newline)
    assert list(read_texts(tmp_path / "a.jsonl")) == texts
    assert list(read_texts(tmp_path / "a.txt")) == texts[:1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a', "Unterminated"),
        (b'{"body": "a"}', r"fields are \['body'\]"),
        (b'{"text": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
        list(read_texts(tmp_path / "a.jsonl"))
