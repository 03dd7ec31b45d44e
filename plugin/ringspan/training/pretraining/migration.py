"""What earlier versions stored of a run, in today's terms. Such a run goes on with the same batches.

record            written by      what it lacks
none              4b44768         all but what its optimizer and its stream tell
format 1          3ffd6b4         `control_tokens`, which was always on; checksums of held-out documents
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.training.checkpoints.folder import CheckpointError, Folder
from ringspan.training.checkpoints.store import newest_record, read_small_state
from ringspan.training.pretraining import held_out
from ringspan.training.pretraining.record import FORMAT, Record, StageRecord, as_json
from ringspan.training.tokens.documents import Documents
from ringspan.training.tokens.migration import in_released_order
from ringspan.training.tokens.stream import PackedStream
from ringspan.training.tokens.token_folder import is_token_folder


def read_record(output: Path) -> tuple[int, Record]:
    """The newest checkpoint's step and record, in whichever format it has. Every rank must call it."""
    done, stored = newest_record(output / "checkpoints")
    if stored is None:
        return done, _from_no_record(output, done) if done else Record()
    if (format := stored.pop("format", None)) not in (1, FORMAT):
        raise CheckpointError(f"Another script or a newer ringspan wrote {output}/checkpoints. Use another output.")
    record = Record([StageRecord(**stage) for stage in stored.pop("stages")], **stored)
    if format == 1:
        with fail_on_all_ranks(OSError):
            if rank_and_world()[0] == 0:
                _from_format_1(record, output)
        record = gather_objects(record)[0]
    return done, record


def _from_no_record(output: Path, done: int) -> Record:
    """Rebuild a record for a checkpoint without one, from its optimizer, its stream and its export's RoPE."""
    path = Folder(output / "checkpoints").path(done)
    with fail_on_all_ranks(CheckpointError, f"Cannot load {path} (move it away to resume from an older one). "):
        state = read_small_state(path)
        matrices, stream = state["optimizer"][0], state["others"]["data"]
        settings = {"lr": matrices["initial_lr"], "weight_decay": matrices["weight_decay"], "seed": stream["seed"]}
    config = {}
    if (output / "model/config.json").is_file():
        exported = AutoConfig.from_pretrained(output / "model", trust_remote_code=False)
        config = as_json({"rope_parameters": getattr(exported, "rope_parameters", None)})
    return Record(
        [StageRecord(settings | {"packing": "cut", "control_tokens": True}, config)],
        is_migrated=True,
        first_release=stream,
    )


def _from_format_1(record: Record, output: Path) -> None:
    """Upgrade a record of format 1. Files were read by other rules then, so the run keeps its token folders."""
    record.is_migrated = True
    for stage in record.stages:
        stage.settings["control_tokens"] = True
        for sources in stage.settings.get("data"), stage.settings.get("validation_data"):
            for source in sources if isinstance(sources, list) else ():
                source["control_tokens"] = None
    read = list(record.sources_read())
    made = sorted((output / "tokens").iterdir()) if (output / "tokens").exists() else []
    for folder in filter(is_token_folder, [*made, *(Path(source.path) for source, _ in read)]):
        with suppress(ValueError):  # a draft, or damaged
            fingerprint = held_out.fingerprint(documents := Documents.open(folder))
            if tokens := record.held_out.get(fingerprint):
                record.held_out_checksums[fingerprint] = held_out.checksums(documents, tokens)
            if folder in made:
                record.token_folders |= {source.key: folder.name for source, its in read if its == fingerprint}


def in_its_order(record: Record, stream: PackedStream) -> PackedStream:
    """Make a migrated run's new stream, as for a later stage, read in the order of the version that began it."""
    if record.is_migrated:
        stream.load_state_dict(in_released_order(stream.state_dict()))
    return stream


def tokens_held_out(record: Record, documents: Documents) -> int | None:
    """Infer the held-out tokens of a run without a record: all that its stream lacked, if the data matches."""
    stream: Any = record.first_release
    if stream and (rest := documents.tokens - stream["tokens"]) > 0:
        return rest if documents.hold_out(rest)[0].edges_checksum == stream["checksum"] else None
    return None


def damage_in_export(folder: Path) -> str | None:
    """Find a truncated file in an export without a manifest, by the safetensors headers."""
    for file in sorted(folder.glob("*.safetensors")) or [folder / "model.safetensors"]:
        try:
            safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            return f"{file.name}: {error}"
    return None
