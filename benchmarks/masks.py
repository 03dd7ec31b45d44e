"""What plans say about masks of every kind: wasted work, balance, traffic, and the time that planning takes.

python -m benchmarks.masks [--quick]
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringspan import Layout
from ringspan.schedule.any_mask import AnyMask, MaskArgument, documents
from ringspan.schedule.blocks import BLOCK, Sizes
from ringspan.schedule.pacing import make_timetable
from ringspan.schedule.plan import Plan, make_plan
from ringspan.schedule.traced import Mod

CP = 8
TARGETS = "| Target | 1.15 | | 1.05 | 1.00 | | 1 | 1 |"
HEADER = (
    "| Mask | Pairs computed / shown | Irregular share | Busiest rank / mean | Keys sent / in blocks seen "
    "| Keys sent / full ring | Plan a mask_mod, s | Plan a BlockMask, s |\n" + "|---" * 8 + "|"
)


def block_diffusion(n: int) -> Mod:
    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        q_clean, kv_clean = q >= n // 2, kv >= n // 2
        q_block, kv_block = q % (n // 2) // 32, kv % (n // 2) // 32
        return ((q_block == kv_block) & (q_clean == kv_clean)) | ((q_block > kv_block) & kv_clean)

    return mask_mod


def draft_tree(n: int, nodes: int = 1024) -> Mod:
    sees = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        sees[node] |= sees[(node - 1) // 4]
    prompt = n - nodes
    return lambda b, h, q, kv: (q >= kv) & ((kv < prompt) | sees[(q - prompt).clamp(min=0), (kv - prompt).clamp(min=0)])


def documents_by_lookup(n: int) -> Mod:
    doc = (torch.rand(n, generator=torch.Generator().manual_seed(0)) < 1 / 4096).cumsum(0)
    return lambda b, h, q, kv: (doc[q] == doc[kv]) & (q >= kv)


MASKS: dict[str, Callable[[int], Mod]] = {
    "Causal, as under ALiBi": lambda n: lambda b, h, q, kv: q >= kv,
    "Prefix-LM, a third is prefix": lambda n: lambda b, h, q, kv: (kv < n // 3) | (q >= kv),
    "Window of 4,096 with 4 sinks": lambda n: lambda b, h, q, kv: (q >= kv) & ((q - kv < 4096) | (kv < 4)),
    "Block diffusion, blocks of 32": block_diffusion,
    "Block-causal video, frames of 1,560": lambda n: lambda b, h, q, kv: q // 1560 >= kv // 1560,
    "Draft tree of 1,024 after a prompt": draft_tree,
    "Packed documents, by a lookup": documents_by_lookup,
}


def plan(mask: MaskArgument, layout: Layout, rank: int) -> Plan:
    """All that one rank does at a new mask's first use."""
    tokens = sum(layout.doc_lengths)
    read = AnyMask.read(mask, Sizes(1, 1, tokens, tokens), documents([tokens], False), torch.device("cpu"))
    assert read.fingerprint
    built = read.build()
    make_timetable(result := make_plan(layout, built, rank), layout, built)
    return result


def shown(mask_mod: Mod, layout: Layout) -> tuple[int, int]:
    """By brute force: the pairs that the mask shows, and the keys of other ranks in the blocks that a rank sees."""
    tokens, zero = sum(layout.doc_lengths), torch.tensor(0)
    keys, owners, pairs, needed = torch.arange(tokens), layout.owners.repeat_interleave(layout.sizes), 0, 0
    for rank in range(layout.cp):
        is_seen = torch.zeros(tokens, dtype=torch.bool)
        for queries in layout.indices(rank).int().split(16):
            strip = mask_mod(zero, zero, queries[:, None], keys.int())
            pairs += int(strip.count_nonzero())
            is_seen |= strip.view(torch.uint8).amax(0).bool()
        needed += int((is_seen.view(-1, BLOCK).any(1).repeat_interleave(BLOCK) & (owners != rank)).sum())
    return pairs, needed


def as_block_mask(mask_mod: Mod, tokens: int) -> BlockMask:
    """From the classified mask, because `create_block_mask` evaluates all 10^12 pairs of a million tokens."""
    built = AnyMask.read(mask_mod, Sizes(1, 1, tokens, tokens), documents([tokens], False), torch.device("cpu")).build()
    blocks = torch.arange(tokens // BLOCK)
    touched, full = torch.zeros(2, len(blocks), len(blocks), dtype=torch.bool)
    for part in built, *built.others, *built.irregular:
        start, stop = (edge.view(-1, BLOCK) for edge in part.at(torch.arange(tokens)))
        first = start.where(start < stop, tokens).amin(1, keepdim=True)
        touched |= ((blocks + 1) * BLOCK > first) & (blocks * BLOCK < stop.amax(1, keepdim=True))
        if part not in built.irregular:
            full |= (blocks * BLOCK >= start.amax(1, keepdim=True)) & ((blocks + 1) * BLOCK <= stop.amin(1)[:, None])
    lists = []
    for grid in touched & ~full, full:
        indices = torch.cat([rows.argsort(dim=1, descending=True, stable=True).int() for rows in grid.split(256)])
        lists += grid.sum(1).int()[None, None], indices[None, None]
    return BlockMask.from_kv_blocks(*lists, BLOCK, mask_mod, (tokens, tokens), compute_q_blocks=False)


def seconds_to_plan(mask: MaskArgument, layout: Layout) -> float:
    start = time.process_time()
    plan(mask, layout, CP // 2)
    return time.process_time() - start


def row(name: str, tokens: int, long: int) -> str:
    mask_mod = MASKS[name](tokens)
    layout = Layout.balanced([tokens], CP, mask_mod)
    plans = [plan(mask_mod, layout, rank) for rank in range(CP)]
    irregular = [sum(tiles.work for tiles in each.irregular_tiles) for each in plans]
    work = [more + sum(tiles.work for tiles in each.all_tiles) for each, more in zip(plans, irregular, strict=True)]
    sent, (pairs, needed) = sum(step.fetch.incoming for each in plans for step in each.steps), shown(mask_mod, layout)
    ratios = sum(work) / pairs, sum(irregular) / sum(work), max(work) * CP / sum(work), sent / needed
    mask_mod = MASKS[name](long)
    layout = Layout.balanced([long], CP, mask_mod)
    seconds = [seconds_to_plan(mask, layout) for mask in (mask_mod, as_block_mask(mask_mod, long))]
    cells = [*(f"{x:.3f}" for x in (*ratios, sent / (CP - 1) / tokens)), *(f"{x:.2f}" for x in seconds)]
    return f"| {name} | {' | '.join(cells)} |"


def main(quick: bool) -> None:
    tokens, long = (2**13, 2**14) if quick else (2**17, 2**20)
    print(f"{tokens:,} tokens and cp {CP}; planning at {long:,} tokens, on one core\n\n{HEADER}\n{TARGETS}")
    for name in MASKS:
        print(row(name, tokens, long), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main("--quick" in sys.argv)
