"""Where one rank keeps each token's K/V. This is integers on the host, and serves all layers of one window."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from ringspan.attention.decoding import Span, Visible
from ringspan.schedule.ranges import Ranges

_SPARE = 8  # a buffer has room for an eighth more, so it is copied rarely and wastes little


class Slots:
    """A layer's buffer holds this rank's part of each distinct prompt, and then a step's tokens for all rows at a time.

        a a a | b b | 0 1 2 | 0 1 2 | . . .
        prompts       answers, by row   spare

    When it is full, what is still inside the window moves to a new one.
    """

    def __init__(self, prompts: list[Tensor], rows_of_prompts: list[list[int]], window: int | None) -> None:
        self.window, self._rows_of_prompts = window, rows_of_prompts
        self._rows = sum(map(len, rows_of_prompts))
        self._prompts = prompts  # the columns of each
        self._answers: list[int] = []  # the column of each step
        self.used = sum(map(len, prompts))
        self.capacity = self._with_spare(self.used)
        # What every layer must do to its buffer in the current step:
        self.moved: Ranges | None = None  # start a new one with these slots
        self.written: slice | None = None  # put the new tokens here

    def advance(self, column: int, is_mine: bool) -> None:
        """Begin the step that decodes `column`, whose K/V only one rank keeps."""
        self.moved = self.written = None
        if not is_mine:
            return
        if self.used + self._rows > self.capacity:
            self._move(self.first_column(column))
        self.written = slice(self.used, self.used + self._rows)
        self.used += self._rows
        self._answers.append(column)

    def first_column(self, column: int) -> int:
        """The first that transformers' own cache would still have, when it decodes `column`."""
        return 0 if self.window is None else column - self.window + 1

    def visible(self, first_columns: Sequence[int]) -> Visible:
        """If the rows of each prompt see all from that prompt's `first_columns` on."""
        spans, first_steps, start = [], [0] * self._rows, 0
        for rows, columns, first in zip(self._rows_of_prompts, self._prompts, first_columns, strict=True):
            spans.append(Span(rows, start + int(torch.searchsorted(columns, first)), start + len(columns)))
            start += len(columns)
            for row in rows:
                first_steps[row] = bisect_left(self._answers, first)
        return Visible(spans, slice(start, self.used), first_steps)

    def _move(self, first_column: int) -> None:
        spans, answers, (first_step, *_) = self.visible([first_column] * len(self._prompts))
        kept = [(span.start, span.stop - span.start) for span in spans]
        self._prompts = [columns[columns >= first_column] for columns in self._prompts]
        self._answers = self._answers[first_step:]
        kept.append((answers.start + first_step * self._rows, len(self._answers) * self._rows))
        self.moved = Ranges(*torch.tensor(kept, device="cpu").T)
        self.used = len(self.moved)
        self.capacity = self._with_spare(self.used)

    def _with_spare(self, used: int) -> int:
        return used + self._rows * max(1, used // (_SPARE * self._rows))
