"""The rows of CSV, Parquet and Arrow files, through the loaders of `datasets` with their guessing turned off.

The loaders are built directly, because `load_dataset` would report each file to a download counter on the internet.
"""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, product, repeat
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
from datasets.packaged_modules.arrow.arrow import Arrow
from datasets.packaged_modules.csv.csv import Csv
from datasets.packaged_modules.parquet.parquet import Parquet

from ringspan_patches.data.compression import for_a_loader
from ringspan_patches.data.decoding import AS_NUL, read_lines
from ringspan_patches.data.formats import HOW_TO_STATE

Row = dict[str, Any]

_BATCH_ROWS = 128  # few, because each may be a book
_HEADER_WITHIN_ROWS = 20  # a spreadsheet may have a title above the header
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def read_table(path: Path, format: str, field: str, on_read: Callable[[int], None]) -> Iterator[tuple[str, Row]]:
    """Where each row is, and the row. `on_read` is told about how many bytes of the file have been read."""
    size = path.stat().st_size
    with for_a_loader(path, format) as plain:
        if format in ("csv", "tsv"):
            rows, total = _csv_rows(path, plain, format, field), 0
        else:
            rows, total = _typed_rows(path, plain, format, field), _count_rows(path, plain, format)
        plain_size, characters = plain.stat().st_size, 0
        for number, row in rows:
            characters += len(text) if isinstance(text := row.get(field), str) else 0
            on_read(int(size * min(1, number / total if total else characters / plain_size)))
            yield f"row {number}", row


def rows_of(dataset: Any, field: str) -> Iterator[Row]:
    """Only the columns that are needed, so that no image or sound is decoded."""
    if field in (columns := dataset.column_names or ()):
        dataset = dataset.select_columns(sorted({field, "tools"}.intersection(columns)))
    for batch in dataset.iter(_BATCH_ROWS):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, map(_without_nulls, values), strict=True))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others, with nulls, and a chat template would see those keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _stream(loader: Any, plain: Path, **options: Any) -> Any:
    builder = loader(data_files={"train": [str(plain)]}, cache_dir=str(plain.parent), **options)
    return builder.as_streaming_dataset("train")


def _count_rows(path: Path, plain: Path, format: str) -> int:
    try:
        return pyarrow.parquet.read_metadata(plain).num_rows if format == "parquet" else 0
    except (pyarrow.ArrowException, OSError) as error:
        raise _unreadable(path, format, error) from None


def _typed_rows(path: Path, plain: Path, format: str, field: str) -> Iterator[tuple[int, Row]]:
    try:
        if format == "parquet":
            names = pyarrow.parquet.read_schema(plain).names
            columns = [name for name in names if name in (field, "tools")] if field in names else None
            dataset = _stream(Parquet, plain, columns=columns, batch_size=_BATCH_ROWS)
        else:
            dataset = _stream(Arrow, plain)
        yield from enumerate(rows_of(dataset, field), 1)
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise _unreadable(path, format, error) from None


def _unreadable(path: Path, format: str, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged, or is no {format} file: {error} {HOW_TO_STATE}")


def _csv_rows(path: Path, plain: Path, format: str, field: str) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(2**31 - 1)
    if not (header := _find_header(path, "\t" if format == "tsv" else ",", field)):
        return
    dialect, above, names = header
    _check_rows(path, dialect, above, len(names))
    with plain.open("rb") as file:
        utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    numbers = [str(number) for number in range(len(names))]
    dataset = _stream(
        Csv,
        plain,
        **dialect,
        skiprows=above + 1,
        header=None,
        names=numbers,
        index_col=False,
        features=datasets.Features(dict.fromkeys(numbers, datasets.Value("large_string"))),
        na_filter=False,
        skip_blank_lines=False,
        encoding="utf-16" if utf16 else "utf-8-sig",
        encoding_errors=AS_NUL,
        chunksize=_BATCH_ROWS,
    )
    for number, cells in enumerate(rows_of(dataset, field), above + 2):
        row = dict(zip(names, cells.values(), strict=True))
        if _MESSAGES.match(row[field]):
            row[field] = _parse_messages(row[field], f"{path}, row {number}")
        yield number, row


def _find_header(path: Path, usual: str, field: str) -> tuple[dict[str, Any], int, list[str]] | None:
    """The options with which a row has a cell `field`, the number of rows above that one, and its cells."""
    lines = list(islice(read_lines(path), _HEADER_WITHIN_ROWS))
    if not any(line.strip() for line in lines):
        return None
    for above, delimiter in product(range(len(lines)), (usual, ",", ";", "\t", "|")):
        *titles, cells = islice(chain(csv.reader(lines, delimiter=delimiter), repeat([])), above + 1)
        if any(sum(map(bool, title)) >= max(2, len(cells)) for title in titles):
            continue  # a full row stands above, so this one is data
        names = [cell.strip().strip('"') for cell in cells]
        if field not in names:
            names = [field if name.lower() == field.lower() else name for name in names]
        if names.count(field) > 1:
            raise ValueError(f"{path} has several columns named {field!r}. Rename all but one.")
        if field in names:
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])  # as in "id, text"
            return {"delimiter": delimiter, "skipinitialspace": spaced}, above, names
    first = next(line.strip() for line in lines if line.strip())
    raise ValueError(f"{path} has no column {field!r}. Its first line is {first[:200]!r}. Name the text's column.")


def _check_rows(path: Path, dialect: dict[str, Any], above: int, columns: int) -> None:
    """The loader would drop a stray quote, or the text after a stray delimiter, without a word."""
    reader, line, delimiter = csv.reader(read_lines(path), strict=True, **dialect), 1, dialect["delimiter"]
    remedy = f'Put a cell in quotes if it holds {delimiter!r}, a quote or a line end, and write a quote in it as "".'
    try:
        for number, cells in enumerate(reader):
            if number > above and len(cells) != columns and any(map(str.strip, cells)):
                raise ValueError(f"{path}, line {line}: it has {len(cells)} cells, the header {columns}. {remedy}")
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. {remedy}") from None


def _parse_messages(cell: str, where: str) -> Any:
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}: the messages are not JSON: {error.msg}. Write them with `json.dumps`.") from None
