"""An endless stream of packed rows, whose place is one number on any mesh."""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan.comm.mesh import device_of
from ringspan.nn.loss import IGNORED
from ringspan.training.documents import Documents


class PackedStream:
    """Documents, shuffled anew in each epoch, laid end to end and cut into rows of `length` tokens.

    Each step takes the next `rows` rows, and `next` gives this replica's share. Positions restart at
    every document, which keeps the documents apart. The stream never ends.

    Args:
        documents: The tokenized data.
        mesh: The mesh from `ringspan.init_mesh`. Ranks with the same dp rank get the same batches.
        rows: The rows in a step, over all replicas.
        length: The tokens in a row.
        seed: It decides the order of the documents, and must be the same on all ranks.

    Raises:
        ValueError: `rows` is not a positive multiple of dp, or `length` is below 2 or above the data's tokens.
    """

    def __init__(self, documents: Documents, mesh: DeviceMesh, rows: int, length: int, seed: int = 0) -> None:
        self._replica, self._replicas = mesh.get_local_rank("dp"), mesh["dp"].size()
        if rows < 1 or rows % self._replicas:
            raise ValueError(f"The {rows} rows of a step must be a positive multiple of dp={self._replicas}.")
        if not 2 <= length <= documents.tokens:
            raise ValueError(f"A row of {length} tokens must have from 2 to the data set's {documents.tokens}.")
        self._documents, self._rows, self._length, self._seed = documents, rows, length, seed
        self._device = device_of(mesh)
        self._fingerprint = zlib.crc32(documents.edges.numpy().data)
        self._position = 0  # tokens that have been given out, over all replicas
        self._shuffled: tuple[int, Tensor, Tensor] | None = None

    def __iter__(self) -> "PackedStream":
        return self

    def __next__(self) -> dict[str, Any]:
        """This replica's next batch, as keywords for the model.

        Returns:
            `input_ids`, `position_ids` and `labels`, each [rows / dp, length] on the mesh's device, and
            `num_items_in_batch`, the step's targets per replica.
        """
        rows = [self._pieces(self._position + row * self._length) for row in range(self._rows)]
        self._position += self._rows * self._length
        share = self._rows // self._replicas
        mine = [piece for row in rows[self._replica * share :][:share] for piece in row]
        ids = self._documents.read(mine).view(share, self._length).to(self._device)
        positions = torch.cat([torch.arange(length) for _, length in mine]).view_as(ids).to(self._device)
        # Each replica divides by the mean count, so that every target of the step weighs the same on any mesh.
        targets = sum(self._length - len(row) for row in rows) / self._replicas
        labels = ids.masked_fill(positions == 0, IGNORED)
        return {"input_ids": ids, "position_ids": positions, "labels": labels, "num_items_in_batch": targets}

    def state_dict(self) -> dict[str, int]:
        """The stream's place, and what identifies its data and order. It is the same on all ranks."""
        identity = {"seed": self._seed, "tokens": self._documents.tokens, "checksum": self._fingerprint}
        return identity | {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on from a saved place. The mesh, `rows` and `length` may have changed since.

        Args:
            state: The result of `state_dict`.

        Raises:
            ValueError: The documents or the seed are not those of the saved stream.
        """
        for name, own in self.state_dict().items():
            if name != "position" and state[name] != own:
                raise ValueError(
                    f"The data has changed: {name} was {state[name]} and is {own}, so samples would be repeated or "
                    "skipped. Use the same data and seed, or start a new run from exported weights."
                )
        self._position = state["position"]

    def _pieces(self, position: int) -> list[tuple[int, int]]:
        """The (start, length) in the file of each document, or part of one, in the row at `position`."""
        pieces, end = [], position + self._length
        while position < end:
            epoch, begin = divmod(position, self._documents.tokens)
            stop = min(begin + end - position, self._documents.tokens)
            starts, edges = self._epoch(epoch)
            first, last = (torch.searchsorted(edges, torch.tensor([begin, stop - 1]), right=True) - 1).tolist()
            cuts = edges[first : last + 2].clamp(begin, stop)
            offsets = starts[first : last + 1] + cuts[:-1] - edges[first : last + 1]
            pieces += list(zip(offsets.tolist(), cuts.diff().tolist(), strict=True))
            position += stop - begin
        return pieces

    def _epoch(self, epoch: int) -> tuple[Tensor, Tensor]:
        """In this epoch's order: where each document starts in the file, and the documents' edges in the stream."""
        if self._shuffled is None or self._shuffled[0] != epoch:
            edges = self._documents.edges
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {epoch}".encode()))
            order = torch.randperm(len(edges) - 1, generator=generator)
            self._shuffled = epoch, edges[order], torch.cat([edges.new_zeros(1), edges.diff()[order].cumsum(0)])
        return self._shuffled[1:]
