"""The one JSON file that all parts write to. docs/verifying.md states its format."""

import json
import math
import platform
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.cuda.nccl

from ringspan import __version__
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Result

FORMAT = 1
# The figures that describe the machine, and not one check.
RATES = "kernel_tflops", "packed_kernel_tflops", "layer_tflops", "link_gb_per_second", "host_gb_per_second"
_PACKAGES = "transformers", "accelerate", "triton", "flash-attn", "flash-attn-3", "flash-attn-4"


def describe_machine(gpus: int) -> dict[str, Any]:
    versions = {"ringspan": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if gpus:
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        with suppress(RuntimeError):  # a cuDNN that does not fit torch; the checks that use it will say so
            versions["cudnn"] = str(torch.backends.cudnn.version())
        if torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    for name in _PACKAGES:
        if package := next(iter(metadata.distributions(name=name)), None):
            versions[name] = package.version
    cards = sorted({torch.cuda.get_device_name(index) for index in range(gpus)})
    return {"card": " and ".join(cards) or "CPU", "gpus": gpus, "versions": versions}


class Report:
    """The report file. It keeps the parts of earlier runs if they are from the same cards and versions."""

    def __init__(self, path: Path, machine: dict[str, Any], replaces_all: bool) -> None:
        """Raise ValueError or OSError now, and not after minutes of work, if `path` cannot take the results."""
        self.path, self.machine = path, machine
        self.parts: dict[str, Any] = {}
        if path.exists():
            earlier = _read(path)
            if earlier["machine"] == machine:
                self.parts = earlier["parts"]
            elif not replaces_all:
                raise ValueError("It is from other cards or versions. Delete it, or name another file with --report.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, name: str, job: CheckJob, results: list[Result], seconds: float) -> None:
        self.parts[name] = {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(seconds),
            "ranks": job.ranks,
            "shows_speed": job.shows_speed,
            "caveat": job.caveat,
            "results": [asdict(result) | {"figures": _finite(result.figures)} for result in results],
        }
        self._write()

    def failed_parts(self) -> list[str]:
        return [name for name, part in self.parts.items() if any(r["status"] == "failed" for r in part["results"])]

    def _rates(self) -> dict[str, float | None]:
        """Collect the rates that hold for a real job: the planner must not take loopback's for the link's."""
        rates: dict[str, float | None] = dict.fromkeys(RATES)
        for part in self.parts.values():
            for result in part["results"] if part["shows_speed"] else ():
                rates |= {name: value for name, value in result["figures"].items() if name in RATES}
        return rates

    def _write(self) -> None:
        content = {"format": FORMAT, "machine": self.machine, "rates": self._rates(), "parts": self.parts}
        draft = self.path.with_name(f"{self.path.name}.partial")
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path)  # an interrupted run leaves the earlier parts whole


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT or not {"machine", "parts"} <= content.keys():
        raise ValueError("It holds something else. Name another file with --report.")
    return content


def _finite(figures: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which a wrong kernel may produce and JSON lacks, by None."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in figures.items()}
