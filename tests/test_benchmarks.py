"""The benchmarks at tiny sizes: that they run, and the figures that do not depend on the clock."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import bench, device_traffic, dynamic, link
from benchmarks.training.workloads import check_gradients, one_process_gradients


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


@pytest.mark.slow
def test_the_figures_of_the_plans(tmp_path):
    cells, _ = run_quickly(tmp_path, "balance")
    assert cells("busiest rank")[0] <= 1.05
    assert cells("Keys sent")[0] <= 0.35
    assert (tmp_path / "balance.png").exists()


@pytest.mark.parametrize("rank", [0, 7])
def test_the_work_around_the_kernel_stays_small(rank):
    assert device_traffic.count(rank, fuse=False).bytes <= 6e9
    pytest.importorskip("triton")
    fused = device_traffic.count(rank, fuse=True)
    assert fused.bytes <= 3.5e9 and fused.launches <= 60


@pytest.mark.slow
def test_the_figures_of_recurrent_layers(tmp_path):
    cells, _ = run_quickly(tmp_path, "recurrences")
    ours, peers = cells("Qwen3.5")
    assert ours <= 0.5 * float(peers.partition("heads: ")[2])
    for measure in "FLOPs", "Activations":
        for layer in "a delta net", "Mamba-2":
            assert cells(f"{measure} on the busiest rank over one process's, {layer}")[0] <= 1.5 / 8


@pytest.mark.slow
def test_the_figures_of_the_memory_budget(tmp_path):
    cells, rows = run_quickly(tmp_path, "auto_memory")
    assert rows == 4 and 0.8 < cells("Peak over the budget")[0] <= 1


@pytest.mark.slow
def test_all_figures_that_need_no_clock(tmp_path):
    cells, rows = run_quickly(tmp_path)
    assert rows == 67
    assert cells("label smoothing on logits")[0] < 0.5
    ours, peers = cells("experts that a rank gathers")
    assert ours == pytest.approx(float(peers.partition("expert_parallel=1: ")[2]) / 4, rel=0.01)
    ours, peers = cells("an export adds")
    assert ours < 0.5 * float(peers.partition("gathered first: ")[2])
    if link.unshare_command():
        ours, peers = cells("on the wire")
        assert ours <= 0.55 * float(peers.partition("torch's ring: ")[2])
    assert (tmp_path / "loopback.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interface", "kind"),
    [("parallelize", "checkpointed"), ("trainer", "padded"), ("trl", "packed"), ("deepspeed", "dense")],
)
def test_all_contenders_train_as_one_process_does(interface, kind):
    """The benchmark compares the gradients itself, and ends if any differ."""
    command = [sys.executable, "-m", "benchmarks.training", interface, kind, "--quick"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    (row,) = (row for row in finished.stdout.splitlines() if row.startswith(f"| {interface} | {kind} | 64 |"))
    assert len(re.findall(r"\d\.\d\d", row)) == (3 if kind == "packed" else 4)


def test_the_figures_of_dynamic_context_parallelism():
    for step in dynamic.draw(dynamic.TYPICAL, 8, range(1, 5), steps=8):
        by_rank = dynamic.flops_by_rank(dynamic.lay_out(step))
        assert sum(by_rank) == sum(dynamic.unpooled(step))
        assert 8 * max(by_rank) <= 1.05 * sum(by_rank)
    sent, bound, _ = dynamic.bytes_row(dynamic.TYPICAL, 12)
    assert float(bound) <= float(sent) <= 0.25


@pytest.mark.slow
def test_dynamic_context_parallelism_and_its_contenders_train_as_one_process_does():
    """The benchmark compares the gradients itself, and ends if any differ."""
    command = [sys.executable, "-m", "benchmarks.dynamic_training", "--quick"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert len(re.findall(r"\| \d+\.\d{3} \|", finished.stdout)) == (9 if link.unshare_command() else 6)


def test_a_wrong_scale_of_the_gradients_ends_the_training_benchmark():
    expected = one_process_gradients("packed", 64, seed=0)
    check_gradients("a peer", expected, expected)
    with pytest.raises(ArithmeticError, match=r"a peer gets lm_head\.weight's gradient wrong"):
        check_gradients("a peer", expected | {"lm_head.weight": 1.001 * expected["lm_head.weight"]}, expected)


def test_only_plots_that_a_page_shows_are_drawn_into_the_docs():
    page = (bench.DOCS_IMAGES.parent / "performance.md").read_text()
    assert set(re.findall(r"images/(\w+)\.png", page)) == set(bench.SHOWN_IN_DOCS)


def test_the_link_is_never_limited_outside_its_namespace(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("a command ran"))
    with pytest.raises(RuntimeError, match="machine's own"), link.limited(1e6):
        pass
