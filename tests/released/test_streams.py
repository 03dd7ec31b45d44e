"""Streams that commit 3ffd6b4 began go on with the same batches. write_streams.py says what the samples hold."""

import ast
import json
import zlib
from pathlib import Path

import pytest

from ringspan.training import Documents
from ringspan.training.packing import windows
from ringspan.training.tokens import migration
from tests.released.write_streams import CHATS, LEGS, RUNS, WEB, WINDOW_ROWS, ids_of, is_target, read_leg, streams_of
from tests.support.breadth import slow

SAMPLES = Path(__file__).parent / "samples"
SAVED = json.loads((SAMPLES / "streams.json").read_text())


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for name, rows in WINDOW_ROWS.items():
        monkeypatch.setattr(windows, name, rows)
    monkeypatch.setattr(migration, "_COUNTED_AT_ONCE", 7)


@pytest.mark.parametrize(("name", "documents"), [("plain", ids_of(WEB, 0)), ("masked", ids_of(CHATS, 1000))])
def test_a_token_folder_of_format_2(name, documents):
    before = {path: path.read_bytes() for path in (SAMPLES / name).iterdir()}
    stored = Documents.open(SAMPLES / name)
    tokens, mask = stored.read([(0, stored.tokens)]), stored.read_mask([(0, stored.tokens)])
    assert [ids.tolist() for ids in tokens.split(stored.edges.diff().tolist())] == documents
    assert mask.equal(is_target(tokens) | (name == "plain")) and stored.has_mask == (name == "masked")
    assert {path: path.read_bytes() for path in (SAMPLES / name).iterdir()} == before


def check_from(run, first, state):
    """Each later leg resumes from a state that today's code saved."""
    for leg, saved in zip(LEGS[first:], SAVED[run][first:], strict=True):
        batches, once, state = read_leg(SAMPLES, run, leg, state)
        assert batches == saved["batches"] and zlib.crc32(repr(once).encode()) == saved["once"]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("first", [slow(1), slow(2), 3, slow(4)])
def test_a_run_goes_on_through_further_saves_and_lengths(run, first):
    check_from(run, first, ast.literal_eval(SAVED[run][first - 1]["state"]))


@pytest.mark.parametrize("run", ["cut, two sources", "whole, two sources"])
def test_a_later_stage_can_begin_in_the_released_order(run):
    check_from(run, 0, migration.in_released_order(streams_of(SAMPLES, run, 2, 2)[0].state_dict()))


@pytest.mark.parametrize(
    ("saved", "run", "cause"),
    [
        ("cut, one source", "whole, one source", "packing was 'cut' and is 'whole'"),
        ("cut, one source", "cut, upsampled", "upsample was {} and is"),
        ("cut, one source", "cut, two sources", "the number of sources was 1 and is 2"),
        ("whole, two sources", "cut, two sources", "packing was 'whole' and is 'cut'"),
    ],
)
def test_other_settings_are_refused(saved, run, cause):
    with pytest.raises(ValueError, match=cause):
        read_leg(SAMPLES, run, LEGS[1], ast.literal_eval(SAVED[saved][0]["state"]))
