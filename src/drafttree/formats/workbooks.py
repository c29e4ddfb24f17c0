"""Excel and OpenDocument workbooks, read as the CSV that their sheet would be saved as."""

import io
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.decoding import read_bytes
from drafttree.formats.records import Record
from drafttree.formats.tables import SAMPLE_ROWS, find_header, no_header, table_records

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def workbook_records(path: Path, keys: Collection[str]) -> Iterator[Record]:
    """The records of the first sheet whose header names one of `keys`. A record's line is the number of its row."""
    sheets = {name: rows for name, rows in _sheets(path).items() if rows}
    for name, rows in sheets.items():
        header = find_header(rows[:SAMPLE_ROWS], keys)
        if header is None:
            continue
        if others := [repr(other) for other in sheets if other != name]:
            warnings.warn(
                f"{path}: only the sheet {name!r} is read. Save {', '.join(others)} as another file to use it too.",
                stacklevel=2,
            )
        return table_records(str(path), rows, header)
    if sheets:
        raise no_header(str(path), keys)
    return iter(())


def _sheets(path: Path) -> dict[str, list[Record]]:
    """Each sheet's rows that are not blank. Hidden sheets come last."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        for about in sorted(workbook.sheets_metadata, key=lambda about: about.visible != SheetVisibleEnum.Visible):
            values = workbook.get_sheet_by_name(about.name).to_python(skip_empty_area=False)
            rows = (Record(line, [_text(value) for value in row]) for line, row in enumerate(values, 1))
            sheets[about.name] = [row for row in rows if any(cell.strip() for cell in row.value)]
    except (CalamineError, OSError) as error:
        raise DrafttreeError(
            f"Cannot read {path} as a workbook ({first_line(error)}); save it again without a password, or as CSV."
        ) from error
    return sheets


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"  # Excel shows 15 digits.
    return str(value).replace("\r\n", "\n")
