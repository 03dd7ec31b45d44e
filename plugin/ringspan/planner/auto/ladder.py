"""The ways to run a batch, from the fastest to the leanest. Each rung keeps the savings of those before it."""

from dataclasses import dataclass, replace

from ringspan.options import Options

_TILE_TOKENS = 8192, 2048, 512
_PASSES_OVER_HEADS = 8


@dataclass(frozen=True)
class Rung:
    checkpointed: int  # the first layers, whose recompute comes when the later ones have freed their activations
    options: Options


def ladder(options: Options, layers: int, kv_heads: int) -> list[Rung]:
    """`kv_heads` are those of one rank."""
    options = replace(options, memory=None)
    rungs = [Rung(count, options) for count in range(layers + 1)]
    savings: list[dict[str, int | bool]] = [{"tile_tokens": size} for size in _TILE_TOKENS]
    if kv_heads > 1:
        savings.append({"tile_kv_heads": -(-kv_heads // _PASSES_OVER_HEADS)})
    savings += [{"offload": True}, {"keep_attention": False}]
    for saving in savings:
        rungs.append(Rung(layers, Options.parse(vars(rungs[-1].options) | saving)))
    return rungs
