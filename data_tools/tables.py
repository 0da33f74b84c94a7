"""Read label and partition files: CSV-like text or JSON that gives each image a value.

The separator and the column of file names are those that match the most images, so titles, comments and blank
rows need no special handling.
"""

import csv
import io
import json
import re
import sqlite3
import sys
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import batched, chain, islice, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from wbgan_dist.data.decoding import InvalidImageError
from wbgan_dist.data.layout import has_image_extension
from wbgan_dist.data_tools.listing import Entry
from wbgan_dist.system.console import log_warning
from wbgan_dist.system.errors import UserError, suggest_name

RowParser = Callable[[], Iterator[list[str]]]  # each call parses the text again, so no row stays in memory

SEPARATORS = ",;\t| "
NON_SPACE = re.compile(r"\S")
JSON_DECODER = json.JSONDecoder(parse_int=sys.intern, parse_float=str)  # numbers keep their spelling
MAX_BYTES, MAX_COLUMNS = 2**28, 256
# An integer as pandas, NumPy and spreadsheets write it.
INTEGER = re.compile(r"-?(0|[1-9]\d*)([.,]0+|(\.\d+)?[eE]\+\d\d)?")
# The missing-value markers of R, pandas, SQL and spreadsheets, and those that count only in a numeric column.
MISSING_MARKER = re.compile(r"N/?A|n/a|NaN|NAN|nan|NULL|null|<NA>|\\N|#[^\W\d]+[/\w]*[!?]|#N/A|#NV|Err:\d+")
NUMERIC_MISSING_MARKER = re.compile(r"[-–?.]+|n\.?a\.?|n[ai]n|nil|none|null|missing|unknown|[-+]?inf", re.I)
NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


def make_row_parsers(name: str, text: str) -> Iterator[RowParser]:
    """Yield one parser for JSON, or one for each separator that `text` may have."""
    if name.lower().endswith((".json", ".jsonl", ".ndjson")):
        get_values = partial(_parse_json_values, name, text)
        is_single = len(values := list(islice(get_values(), 2))) == 1
        get_rows = partial(_tabulate_json, values[0]) if is_single else partial(_tabulate_records, get_values)
        yield lambda: ([_format_cell(value) for value in row] for row in get_rows())
        return
    yield from (partial(_read_csv, text, separator) for separator in SEPARATORS if separator in text)
    yield lambda: (line.strip().rsplit(maxsplit=1) for line in _split_lines(text))  # names with spaces


def _split_lines(text: str) -> Iterator[str]:
    return (line[0].strip(" ") + "\n" for line in re.finditer("^.*", text, re.M))


def _read_csv(text: str, separator: str) -> Iterator[list[str]]:
    for cells in csv.reader(_split_lines(text), delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in cells[:MAX_COLUMNS]]


def _parse_json_values(name: str, text: str) -> Iterator[Any]:
    """Yield each of the concatenated JSON values in `text`."""
    end = 0
    try:
        while start := NON_SPACE.search(text, end):
            value, end = JSON_DECODER.raw_decode(text, start.start())
            yield value
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{name} is neither JSON nor JSON Lines: {error}.") from None


def _tabulate_json(value: Any) -> Iterable[Iterable[Any]]:
    """Accept a list of records or pairs, a mapping of names to values, or columns, also under `labels`."""
    if isinstance(value, dict) and isinstance(value.get("file_name"), str):  # JSON Lines of one line
        value = [value]
    if isinstance(value, dict):
        wrapped = [item for key, item in value.items() if key.lower() == "labels"]
        columns = [[*item.values()] if isinstance(item, dict) else item for item in value.values()]
        if wrapped and (len(value) == 1 or not all(isinstance(column, list) for column in columns)):
            return _tabulate_json(wrapped[0])
        if "." not in "".join(value) and all(isinstance(column, list) for column in columns):
            return chain([value], zip(*columns, strict=False))
        if all(isinstance(item, dict) for item in value.values()):
            return _tabulate_records(lambda: ({"": name} | record for name, record in value.items()))
        return value.items()
    return _tabulate_records(lambda: value if isinstance(value, list) else [])


def _tabulate_records(get_rows: Callable[[], Iterable[Any]]) -> Iterable[Iterable[Any]]:
    if header := [*{key: None for row in get_rows() if isinstance(row, dict) for key in row}][:MAX_COLUMNS]:
        records = (map(row.get, header) for row in get_rows() if isinstance(row, dict))
        return chain([[key or "name" for key in header]], records)
    return (row[:MAX_COLUMNS] for row in get_rows() if isinstance(row, list))


def _format_cell(value: Any) -> str:
    """A list, an object or null gives an empty cell."""
    return value.strip() if isinstance(value, str) else json.dumps(value) if isinstance(value, bool) else ""


class Row(NamedTuple):
    line: int
    name: str
    value: str


def find_missing_markers(values: Iterable[str | None]) -> set[str]:
    """Return those of a column's `values` that stand for a missing value."""
    distinct = set(filter(None, values))
    words = {value for value in distinct if not NUMBER.fullmatch(value)}
    markers = set(filter(MISSING_MARKER.fullmatch, words))
    return (
        words
        if words != distinct and all(map(NUMERIC_MISSING_MARKER.fullmatch, words - markers))
        else markers
    )


class Table:
    """Only the text stays in memory. It is parsed for each pass, and indexed in a temporary database."""

    def __init__(self, name: str, text: str, images: Iterable[str]) -> None:
        self.name, image_count, key_hashes = name, 0, array("q")
        for image in images:
            key_hashes.extend(hash(path[-1]) for path in _list_path_variants(image))
            image_count += 1
        keys, scores = np.sort(key_hashes), [(0, 0)]
        for parser in make_row_parsers(name, text):
            with suppress(csv.Error):
                new_scores, unmatched = _score_columns(parser, keys)
                if max(new_scores) > max(scores):
                    self._parse_rows, scores, unmatched_names = parser, new_scores, unmatched
            if max(scores)[0] >= image_count:
                break
        file_matches, matches = best_score = max(scores)
        if not matches:
            raise UserError(f"{name} matches none of the images. It needs rows such as `000001.jpg,0`.")
        if not file_matches and scores.count(best_score) > 1:
            raise UserError(f"Several columns of {name} could be image numbers. Write full file names.")
        self._name_column = scores.index(best_score)
        if self._name_column in unmatched_names:
            count, example = unmatched_names[self._name_column]
            log_warning(f"{count:,} rows of {name} match no image of the source, such as {example}.")

    @classmethod
    def from_file(cls, path: Path, images: Iterable[str]) -> Self:
        return cls.from_entry(Entry(str(path), str(path), 0, path.stat().st_size, 0), images)

    @classmethod
    def from_entry(cls, file: Entry, images: Iterable[str]) -> Self:
        if file.size > MAX_BYTES:
            raise UserError(f"{file.name} exceeds the limit of 256 MiB. Remove its unused columns.")
        try:
            return cls(file.name, io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig").read(), images)
        except UnicodeDecodeError:
            raise UserError(
                f"{file.name} is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8)."
            ) from None
        except InvalidImageError as error:
            raise UserError(f"Cannot use {file.name}: {error}.") from None

    def find_rows(
        self, images: list[str], column_names: list[str], *, required: bool = False, allow_empty: bool = False
    ) -> list[Row]:
        """Return a `Row` per image, with the value from one of `column_names` or else the only other column.

        Images with equal values share the `Row` of the first of them.
        """
        rows, first_rows, used_lines = [], dict[str, Row](), bytearray()
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE rows (key, line, name, value)")
            database.executemany("INSERT INTO rows VALUES (?,?,?,?)", self._list_rows(column_names, required))
            database.execute("CREATE INDEX by_key ON rows (key)")
            for image in images:
                row = self._find_row(image, database)
                if not (row.value or allow_empty):
                    hint = "Add one" + ", or pass --missing-labels skip" * ("split" not in column_names)
                    raise UserError(f"Line {row.line} of {self.name} gives {row.name} no value. {hint}.")
                used_lines += bytes(max(0, row.line + 1 - len(used_lines)))
                if used_lines[row.line]:
                    other = next(other for other in images if self._find_row(other, database) == row)
                    if other != image:
                        conflict = f"Line {row.line} of {self.name} matches both {other} and {image}"
                        raise UserError(f"{conflict}. Write full paths.")
                used_lines[row.line] = 1
                rows.append(first_rows.setdefault(row.value, row))
        values = first_rows.keys() - find_missing_markers(first_rows) - {""}
        if all(INTEGER.fullmatch(value) and _parse_number(value).is_integer() for value in values):
            for value in (value for value in values if not value.lstrip("-").isdigit()):
                first_rows[value] = first_rows[value]._replace(value=f"{_parse_number(value):.0f}")
        return [first_rows[row.value] for row in rows]

    def _list_rows(self, column_names: list[str], required: bool) -> Iterator[tuple[str, int, bytes, str]]:
        """Yield each row keyed by its path, and by each suffix of its path with "…" prepended."""
        column, header_line = self._find_value_column(column_names, required)
        for line, cells in islice(enumerate(self._parse_rows(), 1), header_line, None):
            if name := _get_cell(cells, self._name_column):
                cell = unicodedata.normalize("NFC", _get_cell(cells, column))
                value = " ".join(cell.replace("\0", "").split())
                path, encoded_name = _normalize_path(name), name.encode(errors="surrogatepass")
                for key in (path, *(("…", *end) for end in _list_path_suffixes(path))):
                    yield ascii(key), line, encoded_name, value.encode(errors="replace").decode()

    def _find_row(self, image: str, database: sqlite3.Connection) -> Row:
        """Return the row that matches the longest suffix of the path `image`, then its extension and case."""
        paths = _list_path_variants(image)
        keys = (key for path in paths for key in (path, ("…", *path), *_list_path_suffixes(path)))
        query = "SELECT line, name, value FROM rows WHERE key = ? ORDER BY line"
        results = (database.execute(query, [ascii(key)]).fetchall() for key in keys)
        if not (rows := next(filter(None, results), None)):
            raise UserError(f"{self.name} has no row for {image}. Add the row, or remove the image.")
        matches = [Row(line, name.decode(errors="surrogatepass"), value) for line, name, value in rows]
        basename = image.rpartition("/")[2]
        exact = [row for row in matches if row.name.endswith(basename)]
        caseless = [row for row in matches if row.name.lower().endswith(basename.lower())]
        first, *others = exact or caseless or matches
        if other := next((row for row in others if row.value != first.value), None):
            lines = f"{first.value!r} on line {first.line} and {other.value!r} on line {other.line}"
            raise UserError(f"{self.name} gives {image} both {lines}. Keep one of them.")
        return first

    def _find_value_column(self, column_names: list[str], required: bool) -> tuple[int, int]:
        """Return the index of the value column, and the line number of the header or 0 if there is none."""
        name_column = self._name_column

        def is_data_row(cells: list[str]) -> bool:
            return _is_image_name(_get_cell(cells, name_column))

        def read_body() -> Iterator[list[str]]:
            if any(map(is_data_row, self._parse_rows())):
                return filter(is_data_row, self._parse_rows())
            return islice(self._parse_rows(), sum(1 for _ in self._parse_rows()) // 2, None)

        preamble = list(takewhile(lambda cells: not is_data_row(cells), islice(self._parse_rows(), 100)))
        for title in map(_normalize_title, column_names):
            for line, cells in reversed(list(enumerate(preamble, 1))):
                titles = [_normalize_title(cell) for cell in cells]
                if title in titles and sum(map(bool, titles)) > 1:
                    # CelebA's list of attributes, like R's tables, has no title for the names.
                    has_extra_cell = (len(row) > len(cells) and row[-1] for row in read_body() if row)
                    shift = name_column == 0 and all(has_extra_cell)
                    if (column := titles.index(title) + shift) != name_column:
                        return column, line
        titles = [cell for cell in max(reversed(preamble), key=len, default=[]) if cell]
        if required and (titles or column_names != ["label"]):  # StyleGAN's pairs have no header
            hint = suggest_name(column_names[0], titles) if titles else "Check the name."
            raise UserError(f"{self.name} has no column {column_names[0]!r}. {hint}")
        other_columns = {index for cells in read_body() for index, cell in enumerate(cells) if cell}
        other_columns.discard(name_column)
        if len(other_columns) != 1:
            raise UserError(
                f"{self.name} has {len(other_columns)} columns besides the file names, not 1. "
                f"Add a header with a column `{column_names[0]}`, or for labels give --label-column."
            )
        return other_columns.pop(), 0


def _score_columns(
    parser: RowParser, keys: np.ndarray
) -> tuple[list[tuple[int, int]], dict[int, tuple[int, str]]]:
    """Return a score per column, and the (count, first example) of each column's unmatched file names.

    A score is (matching file names, all matching cells). `keys` holds the sorted hashes of the images' stems.
    File names rank first, since a column of row numbers also matches 1.jpg and 2.jpg.
    """
    matches: dict[int, tuple[array, array]] = defaultdict(lambda: (array("q"), array("q")))
    unmatched: dict[int, tuple[int, str]] = {}
    for lines in batched(parser(), 4096):
        for index, column in enumerate(zip_longest(*lines, fillvalue="")):
            cells, (files, others) = list(dict.fromkeys(column)), matches[index]
            hashes = np.array([hash(_normalize_path(cell)[-1]) for cell in cells])
            is_known = keys.searchsorted(hashes, "right") > keys.searchsorted(hashes)
            for cell, is_match in zip(cells, is_known.tolist(), strict=True):
                if is_match:
                    (files if _is_image_name(cell) else others).append(hash(cell))
                elif _is_image_name(cell):
                    count, first = unmatched.get(index, (0, cell))
                    unmatched[index] = count + 1, first
    counts = ([len(np.unique(hashes)) for hashes in column] for column in matches.values())
    return [(files, files + others) for files, others in counts] or [(0, 0)], unmatched


def _get_cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def _normalize_title(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _is_image_name(cell: str) -> bool:
    return "." in cell and has_image_extension(cell)


def _normalize_path(name: str) -> tuple[str, ...]:
    """Return the directories and the stem. A bare number loses its leading zeros, as in a spreadsheet."""
    *directories, stem = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    if _is_image_name(stem):
        stem = stem.rpartition(".")[0]
    elif stem.isdecimal():
        stem = "/" + stem.lstrip("0")  # no file name has a slash, so this matches only other bare numbers
    return *[directory for directory in directories if directory not in ("", ".")], stem


def _list_path_variants(image: str) -> list[tuple[str, ...]]:
    *directories, stem = path = _normalize_path(image)
    return [path, (*directories, "/" + stem.lstrip("0"))] if stem.isdecimal() else [path]


def _list_path_suffixes(path: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [path[start:] for start in range(1, len(path))]
