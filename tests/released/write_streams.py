"""How samples/streams.json and the token folders of format 2 were made. Never write them again with newer code.

With commit 3ffd6b4 on the path:    python -m tests.released.write_streams tests/released/samples
"""

import json
import sys
import zlib
from pathlib import Path

from ringspan.training import Documents, PackedStream
from ringspan.training.packing import windows
from tests.training.streams import Replica

WEB = [1 + (7 * number**2 + 3 * number) % 11 + 25 * (number % 13 == 5) for number in range(40)]
CHATS = [2 + (5 * number**2 + number) % 17 for number in range(15)]
WINDOW_ROWS = {"_FEWEST_ROWS": 4, "_MOST_ROWS": 12}  # so that an epoch has several windows
KEYS = "input_ids", "position_ids", "labels", "num_items_in_batch"
DP = 2
LEGS = (3, 4, 12), (5, 2, 12), (2, 2, 31), (7, 4, 7), (12, 4, 16)  # steps, rows and length between two saves
MIXES = {
    "one source": (1, {}),
    "upsampled": (1, {"upsample": {0: 0.5, 5: 1, 20: 2.5}}),
    "two sources": (2, {"seed": 3}),
    "weighted and upsampled": (2, {"weights": [0.3, 0.7], "upsample": [{8: 1.5}, {0: 0, 6: 2}], "seed": 5}),
}
RUNS = [f"{packing}, {mix}" for packing in ("cut", "whole") for mix in MIXES]


def ids_of(lengths, first):
    return [list(range(first + sum(lengths[:at]), first + sum(lengths[: at + 1]))) for at in range(len(lengths))]


def is_target(token):
    return token % 5 > 1


def streams_of(samples, run, rows, length):
    """One for each replica."""
    packing, mix = run.split(", ")
    count, options = MIXES[mix]
    sources = [Documents.open(samples / "plain").hold_out(20)[0], Documents.open(samples / "masked")][:count]
    return [PackedStream(sources, Replica(rank, DP), rows, length, packing=packing, **options) for rank in range(DP)]


def digest(batches):
    """One number for each replica's batch, which keeps the sample small."""
    return [
        zlib.crc32(json.dumps([batch[key] for key in KEYS], default=lambda x: x.tolist()).encode()) for batch in batches
    ]


def read_leg(samples, run, leg, state):
    """The batches' digests, those of a validation, and the state after them."""
    steps, rows, length = leg
    streams = streams_of(samples, run, rows, length)
    for stream in streams if state else ():
        stream.load_state_dict(state)
    batches = [digest(map(next, streams)) for _ in range(steps)]
    return batches, digest(streams[0].once()), streams[0].state_dict()


def main(samples):
    Documents.write(samples / "plain", ids_of(WEB, 0))
    chats = ids_of(CHATS, 1000)
    Documents.write(samples / "masked", chats, masks=[list(map(is_target, ids)) for ids in chats])
    vars(windows).update(WINDOW_ROWS)
    runs = {run: [] for run in RUNS}
    for run, legs in runs.items():
        state = None
        for leg in LEGS:
            batches, once, state = read_leg(samples, run, leg, state)
            legs.append({"batches": batches, "once": zlib.crc32(repr(once).encode()), "state": repr(state)})
    lines = (f"{json.dumps(run)}: {json.dumps(legs)}" for run, legs in runs.items())
    (samples / "streams.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
