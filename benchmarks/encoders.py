"""How much of a vision-language model's work before its decoder falls to one rank. These are counts, not times."""

import copy
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from benchmarks.report import Result
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.verify.models import build_model

CP = 4
_TEXT = 16  # tokens before each image or video


def encoders(quick: bool) -> list[Result]:
    model = build_model(AutoConfig.for_model("qwen2_5_vl"), None)
    count = 12 if quick else 50
    sides = 2 * torch.randint(1, 4 if quick else 9, (count, 2), generator=torch.Generator().manual_seed(0))
    rows = {
        f"{count} images of mixed sizes": _batch(model, "image", [[1, *side] for side in sides.tolist()]),
        f"one video of {2 * count} frames": _batch(model, "video", [[count, 8, 8]]),  # a patch spans two frames
    }
    results = []
    for name, batch in rows.items():
        ranks, alone = _on_ring(model, batch), _count(model, batch)
        patches = max(rank.patches for rank in ranks) * CP / alone.patches
        tokens = max(rank.tokens for rank in ranks) * CP / alone.tokens
        results += [
            Result(f"Patches in the busiest rank's encoder x cp over all, {name}, cp {CP}", {"ringspan": patches}),
            Result(f"Input embeddings on the busiest rank x cp over all, {name}, cp {CP}", {"ringspan": tokens}),
        ]
    return results


class _Counter(TorchDispatchMode):
    """It watches torch's operators, because a hook on the encoder would keep the encoder whole."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._table = model.get_input_embeddings().weight
        self.patches = self.tokens = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.convolution.default:
            self.patches += len(args[0])
        if op is torch.ops.aten.embedding.default and args[0] is self._table:
            self.tokens += args[1].numel()
        return op(*args, **kwargs or {})


@torch.no_grad()
def _count(model: Any, batch: dict[str, Any]) -> _Counter:
    model(input_ids=batch["input_ids"][:, :_TEXT])  # the first forward also probes the model
    with _Counter(model) as counter:
        model(**batch)
    return counter


def _on_ring(model: Any, batch: dict[str, Any]) -> list[_Counter]:
    def play(transport: Transport) -> _Counter:
        own = copy.deepcopy(model)
        attach(own, transport, Options())
        return _count(own, batch)

    return play_ring(CP, play)


def _batch(model: Any, kind: str, grids: list[list[int]]) -> dict[str, Any]:
    config, grid = model.config.vision_config, torch.tensor(grids)
    placeholder = getattr(model.config, f"{kind}_token_id")
    tokens = (grid.prod(1) // config.spatial_merge_size**2).tolist()
    ids = torch.tensor([[token for count in tokens for token in [5] * _TEXT + [placeholder] * count]])
    pixels = torch.randn(int(grid.prod(1).sum()), 3 * config.temporal_patch_size * config.patch_size**2)
    pixels_name, token_type = ("pixel_values", 1) if kind == "image" else ("pixel_values_videos", 2)
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == placeholder) * token_type,
        pixels_name: pixels,
        f"{kind}_grid_thw": grid,
    }
