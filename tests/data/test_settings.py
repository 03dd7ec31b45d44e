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
        (b"name: a\nsteps: 1,000", "line 2: steps must be a whole number of at least 1, not '1,000'"),
        (b"name: a\nsteps: 0", "line 2: steps must be a whole number of at least 1, not '0'"),
        (b"name: a\nlr: nan", "line 2: lr must be a finite number of at least 0, not 'nan'"),
        (b"name: a\nname: b", "line 2: 'name' is set twice"),
        (b"steps: 2\nname: caf\xe9\n", "line 2: this is not UTF-8"),
        (b"name: a\n\tsteps: 2", "line 2: found character"),
        (b"name: a\nsteps: true", "line 2: steps must be a whole number"),
        (b"name: a\nsteps: 1.5", "line 2: steps must be a whole number"),
        (b"name: a\nfast: maybe", "line 2: fast must be true or false, not 'maybe'"),
        (b"name: a\nextra: 0", "line 2: extra must be a mapping"),
        (b"steps: 2\nname:", "line 2: name must be text"),
        ("name: \u00e9\u00e9\n\nlr: \a".encode("utf-16"), "line 3: YAML does not allow the character"),
        ("name:\xa0a\nsteps: 2".encode(), "line 1: .*no-break space"),
        (b"steps: 2", "does not set 'name'"),
        (b"", "line 1: write one"),
    ],
)
def test_bad_settings_name_the_line(tmp_path, text, message):
    (path := tmp_path / "run.yaml").write_bytes(text)
    with pytest.raises(ValueError, match=rf"run\.yaml,? {message}"):
        read_settings(Settings, path)


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("name", "2024-01-02", "2024-01-02"),
        ("name", "no", "no"),
        ("name", "${HOME}", "${HOME}"),
        ("steps", "010", 10),
        ("steps", "1_000", 1000),
        ("steps", "1e20", 10**20),
        ("lr", "1", 1.0),
        ("fast", "yes", True),
        ("extra", "", {}),
        ("extra", "{a: 5e6, b: 2, c: no, d: [null, True]}", {"a": 5e6, "b": 2, "c": "no", "d": [None, True]}),
    ],
)
def test_a_value_is_read_by_its_fields_type(tmp_path, name, written, value):
    (path := tmp_path / "run.yaml").write_text(f"{name}: {written}")
    from_file = read_settings(Settings, path, [] if name == "name" else ["name=a"])
    from_argument = read_settings(Settings, path, ["name=a", f"{name}={written}"])
    assert repr(getattr(from_file, name)) == repr(getattr(from_argument, name)) == repr(value)  # 1 is not 1.0


@pytest.mark.parametrize(
    ("argument", "cause"), [("steps", "write name=value"), ("lr=-1", "at least 0"), ("extra={a: 1", "expected ','")]
)
def test_a_bad_argument_is_named(tmp_path, argument, cause):
    (path := tmp_path / "run.yaml").write_text("name: a")
    with pytest.raises(ValueError, match=f"argument '{argument}'.*{cause}"):
        read_settings(Settings, path, [argument])


@dataclass
class Source:
    path: str
    weight: float | None = None


@dataclass
class Nested:
    data: str | list[Source] = "a"
    output: str = "b"
    subset: str | None = None
    trackers: list[str] = field(default_factory=list)
    lr: float = 0.0
    stages: list[dict] = field(default_factory=list, metadata={"changes": True})


def test_lists_are_read_by_their_items_types(tmp_path):
    text = "data:\n- 007\n- {path: 1e3, weight: 1e3}\nsubset: 2024\nstages:\n-\n- lr: 1\n  data: [x]\n"
    (path := tmp_path / "run.yaml").write_text(text)
    stages = [{}, {"lr": 1.0, "data": [Source("x")]}]
    assert read_settings(Nested, path) == Nested([Source("007"), Source("1e3", 1000)], subset="2024", stages=stages)
    changes = ["data=[ab].jsonl", "output=[x]", "subset=null", "trackers=wandb", "stages.1.lr=2", "stages.2.data=y"]
    stages = [{"lr": 2.0}, {"lr": 1.0, "data": "y"}]
    assert read_settings(Nested, path, changes) == Nested("[ab].jsonl", "[x]", None, ["wandb"], stages=stages)
    changes = ["data={path: a}", "trackers=[a, b]", "stages=[]"]
    assert read_settings(Nested, path, changes) == Nested([Source("a")], subset="2024", trackers=["a", "b"])
    with pytest.raises(ValueError, match="there are 2 stages, and they are counted from 1"):
        read_settings(Nested, path, ["stages.0.lr=1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages:\n- lr: 1\n- lr: 2\n  outpt: x", "line 4: there is no setting 'outpt'. Write 'output'"),
        ("stages:\n- lr: 1\n  lr: 2", "line 3: 'lr' is set twice"),
        ("stages:\n- lr: 1\n- 5", "line 3: stages must be a mapping"),
        ("data:\n- path: a\n  weight: 30%", "line 3: weight must be a finite number"),
        ("data:\n- a\n- weight: 1", "line 3: this item of data does not set 'path'"),
    ],
)
def test_a_bad_item_names_its_own_line(tmp_path, text, message):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_settings(Nested, path)
