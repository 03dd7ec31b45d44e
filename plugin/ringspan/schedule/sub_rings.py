"""Sub-rings, and the order in which ranks meet.

A *sub-ring* is a group of neighbouring ranks that shares a document. Sub-rings nest, so that one of up to eight
ranks lies inside a machine of eight GPUs. Ranks meet the members of their smallest sub-ring first, so a sub-ring of
n ranks does all its work in the first n - 1 ring steps, and none of its ranks is idle in any of them:

    cp = 8     rank           0 1 2 3 4 5 6 7
               sub-rings of 2 |_| |_| |_| |_|      ring step 1
               sub-rings of 4 |_____| |_____|      ring steps 2 and 3
               the whole ring |_____________|      ring steps 4 to 7
"""

from functools import cache


@cache
def branching(cp: int) -> tuple[int, ...]:
    """How many sub-rings of one size make one of the next: the prime factors of cp, the smallest first."""
    if cp == 1:
        return ()
    factor = next(factor for factor in range(2, cp + 1) if cp % factor == 0)
    return factor, *branching(cp // factor)


def partner(rank: int, step: int, cp: int, direction: int) -> int:
    """The rank that `rank` sends K/V to in a ring step (`direction` 1), or gets them from (-1).

    Write both numbers with one digit for each size of sub-ring, and add them without carrying.
    For a power of two, that is `rank ^ step`, and for a prime, `(rank + step) % cp`.
    """
    result, place = 0, 1
    for base in branching(cp):
        result += (rank // place + direction * (step // place)) % base * place
        place *= base
    return result
