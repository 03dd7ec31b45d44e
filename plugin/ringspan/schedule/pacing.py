"""Cutting a plan's ring steps into rounds, so that transfers hide behind the kernels and little else is done.

A *round* is the work between two batches of messages. It is usually one ring step, with two exceptions:

    cp = 2    ring step   |  1  |                          a large block comes in halves, and work starts on the first
              round       |  |  |

    cp = 8    ring step   | 1 | 2 | 3 | 4 | 5 | 6 | 7 |    short blocks come in pairs, which make one kernel call
              round       |   |       |       |       |

All ranks cut alike, because NCCL can hang if they put their messages into different batches.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import Plan, RingStep, Transfer
from ringspan.schedule.tiles import Tiles

# Tokens on a rank. A kernel's time grows as their square, so on longer shards all that is around it is negligible.
SHORT_SHARD = 16384
FEWEST_HALVED = 1024  # keys. A smaller block takes less time to travel than a second round takes to launch.
_ALIGNMENT = 128  # fused kernels work on this many tokens at a time


@dataclass(frozen=True)
class Round:
    fetches: list[Transfer]  # what they bring, laid end to end, is the round's block
    tiles: list[Tiles]
    give_backs: list[Transfer]  # each takes the gradient of what one fetch has brought

    @property
    def block_size(self) -> int:
        return sum(fetch.incoming for fetch in self.fetches)


@dataclass(frozen=True)
class Timetable:
    """A plan as the executor runs it."""

    local: Tiles
    put_off: int  # the local work, in query-key pairs, that the backward does last
    rounds: list[Round]
    relayed: bool
    irregular: tuple[Tiles, ...] = ()  # against the rank's own keys

    @cached_property
    def local_first(self) -> Tiles:
        """In the backward, it hides the first K/V coming in."""
        return self.local.of_queries(self.local_last.query_stop, self.local.query_stop)

    @cached_property
    def local_last(self) -> Tiles:
        """It hides the last gradients going home."""
        return self.local.of_queries(0, _aligned(self.local.queries_with_work(self.put_off)))

    @cached_property
    def largest_block(self) -> int:
        return max((each.block_size for each in self.rounds), default=0)

    def keys_before(self, tiles: Tiles) -> int:
        """How many keys come before these tiles' block, in the order of `Plan.keys`."""
        of_blocks, of_own = self._keys_before
        return of_blocks.get(tiles, of_own)

    @cached_property
    def _keys_before(self) -> tuple[dict[Tiles, int], int]:
        *firsts, of_own = accumulate((each.block_size for each in self.rounds), initial=0)
        return {tiles: first for each, first in zip(self.rounds, firsts, strict=True) for tiles in each.tiles}, of_own

    @cached_property
    def most_sent(self) -> int:
        """The most keys that one round sends, and later gets the gradients of."""
        return max((sum(back.incoming for back in each.give_backs) for each in self.rounds), default=0)


def make_timetable(plan: Plan, layout: Layout, mask: Mask) -> Timetable:
    """`layout` is that of the keys."""
    is_short = sum(layout.doc_lengths) <= SHORT_SHARD * layout.cp
    is_one_document = int(mask.start[-1]) == 0  # and has no window
    rounds = [Round([step.fetch], [step.tiles, *step.irregular], [step.give_back]) for step in plan.steps]
    if len(plan.steps) == 1 and not plan.relayed and _is_large(plan.steps[0], layout):
        rounds = _halves(plan.steps[0])
    elif layout.cp % 2 == 0 and is_short and is_one_document and not plan.relayed:
        # The two owners of a pair are neighbours, so the same queries see both. Only local work hides the first block.
        rounds[1:] = map(_pair, plan.steps[1::2], plan.steps[2::2])

    # Half a ring step's work. All ranks of a sub-ring put off the same amount, so they stay in step.
    last_step = next((step for step in reversed(plan.steps) if step.fetch.incoming), None)
    put_off = min(plan.local.work, last_step.tiles.work) // 2 if last_step else 0
    local = plan.local
    if is_short and any(step.fetch.incoming or step.give_back.incoming for step in plan.steps):
        (local,) = _leaving_room([local])
        rounds = [replace(each, tiles=_leaving_room(each.tiles)) for each in rounds]
    return Timetable(local, put_off, rounds, plan.relayed, plan.irregular)


def _is_large(step: RingStep, layout: Layout) -> bool:
    """Whether half a shard or more travels, either way. Halves of less would save too little to pay for their calls."""
    keys = max(step.fetch.incoming, step.give_back.incoming)
    return keys >= FEWEST_HALVED and 2 * layout.cp * keys >= sum(layout.doc_lengths)


def _halves(step: RingStep) -> list[Round]:
    own_keys, incoming = step.fetch.own_keys, step.fetch.incoming
    assert own_keys is not None, "a relay passes its blocks on in full"
    rounds = []
    for (start, stop), sent in zip(_in_two(incoming), _in_two(len(own_keys)), strict=True):
        keys = own_keys.part(*sent)
        fetch = replace(step.fetch, incoming=stop - start, own_keys=keys)
        give_back = replace(step.give_back, incoming=len(keys), own_keys=keys)
        tiles = [each.of_keys(start, stop).shifted(-start) for each in (step.tiles, *step.irregular)]
        rounds.append(Round([fetch], tiles, [give_back]))
    return rounds


def _in_two(tokens: int) -> tuple[tuple[int, int], tuple[int, int]]:
    middle = _aligned(tokens // 2)
    return (0, middle), (middle, tokens)


def _aligned(tokens: int) -> int:
    return tokens // _ALIGNMENT * _ALIGNMENT or tokens


def _pair(first: RingStep, second: RingStep) -> Round:
    tiles = first.tiles.joined(second.tiles.shifted(first.fetch.incoming))
    tiles += *first.irregular, *(each.shifted(first.fetch.incoming) for each in second.irregular)
    return Round([first.fetch, second.fetch], tiles, [first.give_back, second.give_back])


def _leaving_room(tiles: list[Tiles]) -> list[Tiles]:
    return [replace(each, leaves_room=True) for each in tiles]
