"""A corpus of many documents takes little memory and time, and damage in it ends all ranks."""

import subprocess
import sys
import tracemalloc

import pytest

from benchmarks.packing import measure_opening, write_sparse
from ringspan.training import Documents, PackedStream
from tests.data.test_token_folder import flip_a_bit
from tests.support.files import ROOT
from tests.training.streams import Replica, corpus

STREAMS = [{"packing": packing, "upsample": upsample} for packing in ("cut", "whole") for upsample in (None, {8192: 4})]


@pytest.mark.slow
@pytest.mark.parametrize("checked", [True, False])
def test_no_stream_holds_as_much_as_half_of_the_edges(tmp_path, checked):
    """tracemalloc sees all that is read from the files, as numpy holds that."""
    write_sparse(tmp_path / "tokens", 3_000_000, checked)
    tracemalloc.start()
    try:
        for options in STREAMS:
            rest, _ = Documents.open(tmp_path / "tokens").hold_out(10**5)
            stream = PackedStream(rest, Replica(), 2, 256, **options)
            stream.load_state_dict(stream.state_dict())
            assert f"{rest.count:,} documents" in stream.describe() and next(stream)["input_ids"].shape == (2, 256)
        assert tracemalloc.get_traced_memory()[1] < 4 * rest.count
    finally:
        tracemalloc.stop()
        for file in (tmp_path / "tokens").iterdir():
            file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("checked", [True, False])
def test_fifty_million_documents_take_under_200_megabytes_and_2_seconds(tmp_path, checked):
    write_sparse(tmp_path / "tokens", 50_000_000, checked)
    try:
        for options in STREAMS:
            seconds, megabytes = measure_opening([tmp_path / "tokens"], 20, **options)
            assert seconds < 2 and megabytes < 200
    finally:
        for file in (tmp_path / "tokens").iterdir():
            file.unlink()


LOOP = """
import sys, ringspan
from ringspan.training import Documents, PackedStream, world_mean
for batch in PackedStream(Documents.open(sys.argv[1]), ringspan.init_mesh(), 2, 1024):
    world_mean(batch["input_ids"].float().mean())
"""


@pytest.mark.slow
def test_damage_that_one_rank_finds_ends_the_job_with_its_cause(tmp_path):
    folder = corpus(tmp_path / "tokens", [1024] * 50).folder  # a row is one block
    flip_a_bit(folder / "tokens.int32", 4096 * 20)
    (tmp_path / "loop.py").write_text(LOOP)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "loop.py", folder]
    job = subprocess.run(launch, capture_output=True, text=True, timeout=90, cwd=ROOT)
    assert job.returncode and job.stderr.count("tokens.int32 is damaged: bytes 81,920 to 86,016") == 1
    assert "A rank has died, raised or skipped a step: read its log" in job.stderr or "SIGTERM" in job.stderr
