"""The benchmarks at tiny sizes: that they run, and the figures that do not depend on the clock."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check, link
from ringspan.kernels.cpu import CpuKernel

SMALL = gpu_check.Sizes(played_ranks=3, timed_tokens=32, checked_tokens=32, heads=2, kv_heads=1, dim=8, rounds=1)


def test_the_table_meets_every_target_that_needs_no_clock(tmp_path):
    command = [sys.executable, "-m", "benchmarks.bench", "--quick", "--images", tmp_path]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    rows = finished.stdout.splitlines()[2:]
    assert len(rows) == 10 and all(row.count("|") == 6 for row in rows)
    for measure in "busiest rank", "Keys sent", "Ring forwards", *(["on the wire"] if link.unshare_command() else []):
        assert [row.endswith("| yes |") for row in rows if measure in row] == [True]
    assert {"loopback.png", "balance.png", "training.png"} <= {image.name for image in tmp_path.iterdir()}


def test_the_link_is_never_limited_outside_its_namespace(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("a command ran"))
    with pytest.raises(RuntimeError, match="machine's own"), link.limited(1e6):
        pass


def test_gpu_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        gpu_check.main()


def verdicts(lines):
    """All but the last line, which depends on the clock."""
    assert lines[-1][0].startswith("efficiency")
    return {text.partition(":")[0]: good for text, good in lines[:-1]}


def test_gpu_check_passes_on_the_cpu(ranks):
    for lines in gpu_check.check_one_device("cpu", SMALL), ranks(2, gpu_check.check_all_devices, "cpu", SMALL)[0]:
        assert list(verdicts(lines).values()) == [True] * 12


def test_gpu_check_notices_a_wrong_kernel(monkeypatch):
    backward = CpuKernel.backward
    monkeypatch.setattr(CpuKernel, "backward", lambda *arguments: [1.02 * grad for grad in backward(*arguments)])
    results = verdicts(gpu_check.check_one_device("cpu", SMALL))
    assert {text.split()[0] for text, good in results.items() if not good} == {"cpu"}
