"""Which rows run in which forward. A plan lists micro-batches: entry i runs on data-parallel rank i % ranks."""

Rows = list[int]


def by_count(groups: list[Rows], size: int) -> list[Rows]:
    """Micro-batches of `size` rows. A larger group goes on to the next ranks, whose pool shares its prompt."""
    rows = [row for group in groups for row in group]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def by_tokens(groups: list[Rows], lengths: list[int], limit: int, ranks: int, is_pooled: bool) -> list[Rows] | None:
    """Micro-batches of at most `limit` tokens, or None if there are none such for all ranks.

    Each row counts in full, as it does in verl, so the limit holds for a batch that runs unshared too.
    """
    if max(lengths) > limit:
        return None
    width = ranks if is_pooled else 1  # so many micro-batches are one forward

    def tokens(rows: Rows) -> int:
        return sum(lengths[row] for row in rows)

    def new_step() -> list[list[Rows]]:
        return [[[] for _ in range(width)] for _ in range(ranks // width)]

    forwards = [each for _ in range(-(-sum(lengths) // (limit * ranks))) for each in new_step()]
    loads, waiting = [0] * len(forwards), groups[::-1]
    while waiting:
        group, lightest = waiting.pop(), loads.index(min(loads))
        trial = [list(rows) for rows in forwards[lightest]]
        for row in sorted(group, key=lambda row: -lengths[row]):
            min(trial, key=tokens).append(row)
        if max(map(tokens, trial)) <= limit:
            forwards[lightest] = trial
            loads[lightest] += tokens(group)
        elif loads[lightest]:
            forwards += new_step()
            loads += [0] * (len(forwards) - len(loads))
            waiting.append(group)
        else:
            waiting += group[len(group) // 2 :], group[: len(group) // 2]

    # The ranks of a step wait for each other, so they get micro-batches of like sizes.
    plan = [rows for i in sorted(range(len(loads)), key=lambda i: -loads[i]) if loads[i] for rows in forwards[i]]
    plan += [[] for _ in range(-len(plan) % ranks)]
    for place, empty in enumerate(plan):
        if not empty:  # each rank must run each step
            step = plan[place - place % ranks :][:ranks]
            if not (donors := [rows for rows in step if len(rows) > 1] or [rows for rows in plan if len(rows) > 1]):
                return None
            donor = max(donors, key=tokens)
            empty += [donor.pop() for _ in range(len(donor) // 2)]
    return plan
