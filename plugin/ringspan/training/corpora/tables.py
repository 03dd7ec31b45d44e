"""The rows of CSV, Parquet and Arrow files, as `csv` and pyarrow stream them.

The CSV loader of `datasets` drops a stray quote, or the text after a stray delimiter, without a word. Its other
loaders wrap pyarrow's, but open a file by its name, so that a failed transfer could not be told from damage.
"""

import csv
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, product, repeat
from pathlib import Path
from typing import Any

import pyarrow

from ringspan.training.corpora.decoding import read_blocks, split_lines
from ringspan.training.corpora.files import open_file, read_bytes
from ringspan.training.corpora.formats import HOW_TO_STATE, parse_name

Row = dict[str, Any]

_BATCH_ROWS = 128  # few, because each may be a book
_HEADER_WITHIN_ROWS = 20  # a spreadsheet may have a title above the header
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def rows_of(dataset: Any, field: str) -> Iterator[Row]:
    """The rows of a `datasets.IterableDataset`."""
    if columns := _needed(dataset.column_names or [], field):
        dataset = dataset.select_columns(columns)
    for batch in dataset.iter(_BATCH_ROWS):
        yield from _rows(batch)


def _needed(columns: list[str], field: str) -> list[str]:
    """Choose the columns to decode, so no image or audio is. Without `field`, all are, for the error to name."""
    return [name for name in columns if name in (field, "tools") or field not in columns]


def _rows(batch: dict[str, list[Any]]) -> Iterator[Row]:
    return (dict(zip(batch, map(_without_nulls, values), strict=True)) for values in zip(*batch.values(), strict=True))


def _without_nulls(value: Any) -> Any:
    """Drop the null keys that Arrow gives every message from the others, which a chat template would see."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def typed_rows(path: Path, format: str, field: str, on_read: Callable[[float], None]) -> Iterator[tuple[str, Row]]:
    """Where each row of a Parquet or Arrow file is, and the row. `on_read` is told what share has been read."""
    with _seekable(path) as file:
        try:
            batches = _batches(file, format, field, on_read)
            for number, row in enumerate(chain.from_iterable(_rows(_decoded(batch)) for batch in batches), 1):
                yield f"row {number}", row
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the file's
                raise
            raise ValueError(f"{path} is damaged, or is no {format} file: {error} {HOW_TO_STATE}") from None


@contextmanager
def _seekable(path: Path) -> Iterator[Any]:
    with open_file(path) as file, tempfile.TemporaryFile() as unpacked:
        # pandas names a file a.parquet.gzip if only its columns are compressed.
        if is_packed := parse_name(path.name).compression and file.read(4) != b"PAR1":
            unpacked.writelines(read_bytes(path, 2**20))
        yield unpacked if is_packed else file


def _batches(file: Any, format: str, field: str, on_read: Callable[[float], None]) -> Iterator[Any]:
    if format == "parquet":
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file, pre_buffer=False)
        columns = _needed(table.schema_arrow.names, field)
        for number, batch in enumerate(table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)):
            on_read(number * _BATCH_ROWS / table.metadata.num_rows)
            yield batch
        return
    size, _ = file.seek(0, io.SEEK_END), file.seek(0)
    if file.read(6) == b"ARROW1":  # Arrow's format for files. `save_to_disk` writes that for streams.
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        file.seek(0)
        batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        on_read(file.tell() / size)
        needed = batch.select(_needed(batch.schema.names, field))
        yield from (needed.slice(start, _BATCH_ROWS) for start in range(0, len(needed), _BATCH_ROWS))


def _decoded(batch: Any) -> Any:
    if "arrow.json" not in str(batch.schema.types):
        return batch.to_pydict()
    from datasets import Features  # which stores messages of differing shapes as JSON

    return Features.from_arrow_schema(batch.schema).decode_batch(batch.to_pydict())


def csv_rows(path: Path, format: str, field: str, on_read: Callable[[int], None]) -> Iterator[tuple[str, Row]]:
    """Where each row is, and the row. `on_read` is told how many bytes of the file have been read."""
    csv.field_size_limit(2**31 - 1)
    blocks = read_blocks(path, on_read, translate=False)  # a cell keeps its line ends
    lines = chain.from_iterable(
        io.StringIO(each, newline="") if "\r" in each else [each] for each in split_lines(blocks)
    )
    if not any(map(str.strip, top := list(islice(lines, _HEADER_WITHIN_ROWS)))):
        if any(map(str.strip, lines)):
            raise ValueError(f"{path} has no header in its first {len(top)} lines. Remove the blank lines.")
        return
    dialect, above, names = _find_header(path, top, "\t" if format == "tsv" else ",", field)
    reader, line, delimiter = csv.reader(chain(top, lines), strict=True, **dialect), 1, dialect["delimiter"]
    remedy = f'Put a cell in quotes if it holds {delimiter!r}, a quote or a line end, and write a quote in it as "".'
    try:
        for number, cells in enumerate(reader, 1):
            if number > above + 1 and any(map(str.strip, cells)):
                if len(cells) != len(names):
                    raise csv.Error(f"it has {len(cells)} cells, the header {len(names)}")
                row = dict(zip(names, cells, strict=True))
                if _MESSAGES.match(row[field]):
                    row[field] = json.loads(row[field])
                yield f"row {number}", row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. {remedy}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {line}: the messages are not JSON: {error.msg}. Use `json.dumps`.") from None


def _find_header(path: Path, lines: list[str], usual: str, field: str) -> tuple[dict[str, Any], int, list[str]]:
    """The options with which a row has a cell `field`, the number of rows above that one, and its cells."""
    for above, delimiter in product(range(len(lines)), (usual, ",", ";", "\t", "|")):
        *titles, cells = islice(chain(csv.reader(lines, delimiter=delimiter), repeat([])), above + 1)
        names = [cell.strip().strip('"') for cell in cells]
        if field not in names:
            names = [field if name.lower() == field.lower() else name for name in names]
        if field not in names or any(_could_head(title, cells) for title in titles):
            continue
        if names.count(field) > 1:
            raise ValueError(f"{path} has several columns named {field!r}. Rename all but one.")
        return {"delimiter": delimiter, "skipinitialspace": _is_spaced(cells)}, above, names
    first = next(line.strip() for line in lines if line.strip())
    raise ValueError(
        f"{path} has no column {field!r}. Its first line is {first[:200]!r}. Name the text's column with `field`, or "
        "remove that line if it is a title."
    )


def _could_head(title: list[str], cells: list[str]) -> bool:
    """Whether `title` may be the header of a table in which `cells` is data. "My corpus, 2024" is not."""
    has_number = [any(cell.strip()[:1].isdigit() for cell in row) for row in (title, cells)]
    is_prose = (_is_spaced(title) and not _is_spaced(cells)) or has_number == [True, False]
    return len(title) == len(cells) > 1 and all(title) and not is_prose


def _is_spaced(cells: list[str]) -> bool:
    """Whether a space follows each delimiter, as in "id, text"."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
