"""Tables, from CSV or a workbook: where the header is, and the record in each row below it."""

import csv
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from drafttree.errors import DrafttreeError
from drafttree.formats.records import Record, lines

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t"
NO_DELIMITER = "\x1f"  # Leaves each line of a table with one column whole.
TITLE_ROWS = 10  # The most that may stand above the header.
SAMPLE_ROWS = 30  # Enough to judge a header by the rows below it.
KNOWN_COLUMNS = ("id", "question_id", "category", "reference", "system")


class Row(dict[str, Any]):
    """A record of a table. Its values are text, whatever they stand for."""


def _names(row: Record) -> list[str]:
    """The cells that are not empty, spelled as column names."""
    return [cell.strip().lower() for cell in row.value or () if cell.strip()]


def find_header(rows: Sequence[Record], keys: Collection[str]) -> int | None:
    """The index of the first row that names one of `keys`, unless that row is more likely to be data."""
    naming = [index for index, row in enumerate(rows[: TITLE_ROWS + 1]) if not set(_names(row)).isdisjoint(keys)]
    if not naming:
        return None
    first = naming[0]
    if len(naming) > 1 and _is_title_of(rows[first], rows[naming[1]]) and _follows_titles(rows, naming[1], keys):
        return naming[1]
    if first > 0:
        return first if _follows_titles(rows, first, keys) else None
    # Such as "Text, audio or video?" at the top of a list of questions.
    is_sentence = _names(rows[0])[-1].endswith(tuple(".?!")) and all(len(row.value or ()) <= 1 for row in rows[1:])
    return None if is_sentence else 0


def _is_title_of(title: Record, header: Record) -> bool:
    """Whether a row that is just a word such as "Prompt" may be the title of a later header."""
    names = _names(header)
    return len(_names(title)) == 1 and len(names) > 1 and not {*_names(title), "id"}.isdisjoint(names)


def _follows_titles(rows: Sequence[Record], index: int, keys: Collection[str]) -> bool:
    """Whether row `index` starts a table, and the rows above it have another shape."""
    names = _names(rows[index])
    below = rows[index + 1 :]
    if len(names) == 1:
        return bool(below) and all(len(_names(row)) <= 1 for row in below)
    if 2 * sum(len(row.value or ()) > 1 for row in below) <= len(below):
        return False
    is_apart = rows[index].line > rows[index - 1].line + 1
    is_wider = all(len(_names(row)) < len(names) for row in rows[:index])
    return is_apart or is_wider or sum(name in keys or name in KNOWN_COLUMNS for name in names) > 1


def no_header(place: str, keys: Collection[str]) -> DrafttreeError:
    return DrafttreeError(
        f"{place}: no header says which column holds the prompts; start with a row that names it: {', '.join(keys)}."
    )


def table_records(name: str, rows: Iterable[Record], header: int) -> Iterator[Record]:
    """The rows below the one at index `header`, each as a `Row`. `name` says in messages where they came from."""
    rows = iter(rows)
    *titles, names = islice(rows, header + 1)
    if twice := [column for column, count in Counter(_names(names)).items() if count > 1]:
        raise DrafttreeError(f"{name}, line {names.line}: two columns are named {twice[0]!r}; rename one.")
    if any("".join(_names(title)).rstrip(DELIMITERS) != "sep=" for title in titles):  # Excel's mark for the delimiter.
        warnings.warn(f"{name}: line {names.line} is the header, so what is above it is left out.", stacklevel=2)
    columns = [cell.strip() for cell in names.value]
    return (_named(row, columns) for row in rows)


def _named(row: Record, columns: list[str]) -> Record:
    if row.error:
        return row
    if any(row.value[len(columns) :]):
        cause = f"The row has {len(row.value)} cells and the header {len(columns)}"
        return Record(row.line, error=f"{cause}; put a cell that holds the delimiter in quotes.")
    cells = Row()
    for index, column in enumerate(columns):
        cell = row.value[index] if index < len(row.value) else ""
        if column or cell:
            cells[column or f"column {index + 1}"] = cell
    return Record(row.line, cells)


def _csv_rows(text: str, delimiter: str) -> Iterator[Record]:
    """The rows that are not blank, each as a list of cells."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(lines(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = str(error).replace(f"'{NO_DELIMITER}'", "a line end")
            yield Record(line, error=f'Not valid CSV ({cause}); put the cell in quotes, and write a quote in it as "".')
        else:
            if any(cell.strip() for cell in cells):
                yield Record(line, cells)


def csv_records(name: str, text: str, keys: Collection[str]) -> Iterator[Record]:
    """The records of CSV. Its delimiter is the one that finds the earliest header, and the most names in it."""
    readings = []
    for delimiter in NO_DELIMITER + DELIMITERS:
        rows = list(islice(_csv_rows(text, delimiter), SAMPLE_ROWS))
        if (header := find_header(rows, keys)) is not None:
            readings.append((rows[header], header, delimiter))
    if not readings:
        if first := next(_csv_rows(text, ","), None):
            raise no_header(f"{name}, line {first.line}", keys)
        return iter(())
    readings.sort(key=lambda reading: (reading[0].line, -len(_names(reading[0])), -len(reading[0].value)))
    earliest = readings[0][0]
    _, header, delimiter = next((reading for reading in readings if _is_title_of(earliest, reading[0])), readings[0])
    return table_records(name, _csv_rows(text, delimiter), header)


def looks_like_csv(text: str, keys: Collection[str]) -> bool:
    """Whether the first line could be a header of several names, and the next ones its rows."""
    for delimiter in DELIMITERS:
        rows = list(islice(_csv_rows(text, delimiter), SAMPLE_ROWS))
        if len(rows) < 2 or len(_names(rows[0])) < 2 or set(_names(rows[0])).isdisjoint(keys):
            continue
        if 2 * sum(len(row.value or ()) == len(rows[0].value) for row in rows[1:]) >= len(rows):
            return True
    return False
