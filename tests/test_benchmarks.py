"""The benchmarks at tiny sizes: that they run, and the figures that do not depend on the clock."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import bench, gpu_check, link
from ringspan.kernels.cpu import CpuKernel

SMALL = gpu_check.Sizes(played_ranks=3, timed_tokens=32, checked_tokens=32, heads=2, kv_heads=1, dim=8, rounds=1)


def run_quickly(images, *names):
    """A function from a measure to our figure and the peers' cell, and the number of rows."""
    command = [sys.executable, "-m", "benchmarks.bench", *names, "--quick", "--images", images]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    rows = finished.stdout.splitlines()[2:]
    assert all(row.count("|") == 4 for row in rows)

    def cells(measure):
        (row,) = (row for row in rows if measure in row)
        _, _, ours, peers, _ = row.split("|")
        return float(ours), peers

    return cells, len(rows)


def test_the_figures_of_the_plans(tmp_path):
    cells, _ = run_quickly(tmp_path, "balance")
    assert cells("busiest rank")[0] <= 1.05
    assert cells("Keys sent")[0] <= 0.35
    assert (tmp_path / "balance.png").exists()


@pytest.mark.slow
def test_all_figures_that_need_no_clock(tmp_path):
    cells, rows = run_quickly(tmp_path)
    assert rows == 10
    assert cells("Ring forwards")[0] == 1
    if link.unshare_command():
        ours, peers = cells("on the wire")
        assert ours <= 0.55 * float(peers.partition("torch's ring: ")[2])
    assert {"loopback.png", "training.png"} <= {image.name for image in tmp_path.iterdir()}


def test_only_plots_that_a_page_shows_are_drawn_into_the_docs():
    page = (bench.DOCS_IMAGES.parent / "performance.md").read_text()
    assert set(re.findall(r"images/(\w+)\.png", page)) == set(bench.SHOWN_IN_DOCS)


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
