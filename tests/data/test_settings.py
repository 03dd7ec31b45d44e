"""Settings from a YAML file and the command line."""

from dataclasses import dataclass, field

import pytest

from ringspan.training import read_settings


@dataclass
class Settings:
    name: str
    steps: int = field(default=1, metadata={"least": 1})
    lr: float = 0.0
    fast: bool = False
    extra: dict = field(default_factory=dict)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_people_save_them(tmp_path, encoding):
    text = 'name: 007\r\n\r\nsteps: "12"  # é\r\nlr: 6e-4\r\nextra:\r\n  factor: "4.0"\r\n  kind: yarn\r\n'
    (path := tmp_path / "my run.yaml").write_bytes(text.encode(encoding))
    assert read_settings(Settings, path) == Settings("007", 12, 6e-4, False, {"factor": 4.0, "kind": "yarn"})
    changes = ["name=a: b #1", "steps=1e3", "fast=True", "extra={n: 2}"]
    assert read_settings(Settings, path, changes) == Settings("a: b #1", 1000, 6e-4, True, {"n": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name: a\nstep: 3", "line 2: there is no setting 'step'. Write 'steps'"),
        (b"name: a\nsteps: 1,000", "line 2: steps must be a whole number, not '1,000'"),
        (b"name: a\nsteps: 0", "line 2: steps must be at least 1"),
        (b"name: a\nlr: nan", "line 2: lr must be at least 0, and finite"),
        (b"name: a\nname: b", "line 2: 'name' is set twice"),
        (b"steps: 2\nname: caf\xe9\n", "line 2: this is not UTF-8"),
        (b"name: a\n\tsteps: 2", "line 2: found character"),
        (b"steps: 2", "does not set 'name'"),
        (b"", "line 1: write one"),
    ],
)
def test_bad_settings_name_the_line(tmp_path, text, message):
    (path := tmp_path / "run.yaml").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        read_settings(Settings, path)
