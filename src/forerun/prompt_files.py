"""Streams the rows of a file that people make: lines of text, JSON Lines, a JSON list, or CSV."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from forerun.files import encoding_of, parse_json, refuse_lfs_pointer

JSON_SUFFIXES, TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
PROMPT_COLUMNS = frozenset({"prompt", "messages", "prompt_token_ids"})
# In these columns, quotes keep a text's outer spaces.
TEXT_COLUMNS = ("prompt", "text", "input", "system", "stop", "bad_words")
MOST_NESTING = 64
DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20  # such as a title, or Excel's "sep=;"


class Cell(str):
    """A Cell is a value from CSV, which is text whatever it means."""


class Row(NamedTuple):
    """A Row is one entry of an input file, with its place there for error messages."""

    place: str
    value: Any  # Of an object or a CSV row, a dict whose keys are in lower case, with underscores.
    fault: str = ""  # if it cannot be read


def read_rows(path: Path, columns: Collection[str] = PROMPT_COLUMNS) -> Iterator[Row]:
    """Yields a file's rows. A fault that leaves the later rows in doubt is raised; any other comes
    with its row. A table's header is the line that has one of the `columns`.
    """
    if not path.is_file():
        raise ValueError(
            f"the prompt file {path} {'is no file' if path.exists() else 'does not exist'}"
        )
    with path.open("rb") as binary:
        head = binary.read(4096)
    refuse_lfs_pointer(path, head)
    encoding, suffix = encoding_of(head), path.suffix.lower()
    if encoding == "utf-8-sig" and (b"\0" in head or head.startswith(b"PK\3\4")):
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
    start = head.decode(encoding, "ignore").lstrip()
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            if suffix in TABLE_SUFFIXES:
                yield from _table(path, file, columns)
            elif suffix in JSON_SUFFIXES or _looks_like_json(start):
                yield from _json(path, file, start)
            else:
                yield from (_row(place, line, line.rstrip()) for place, line in _lines(path, file))
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid {encoding.upper()}: {error}") from None


def _looks_like_json(start: str) -> bool:
    """Says whether a text starts like JSON. It does not if its first line only begins with a value,
    as a prompt about JSON may.
    """
    with suppress(json.JSONDecodeError, RecursionError):
        line = start.partition("\n")[0].rstrip(", \t\r")
        if json.JSONDecoder().raw_decode(line)[1] < len(line):
            return False
    return bool(re.match(r'(\[\s*)?\{\s*"|\[\s*"', start))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING):
        nested = (each for each in level if isinstance(each, dict | list))
        inner = (each.values() if isinstance(each, dict) else each for each in nested)
        if not (level := list(chain.from_iterable(inner))):
            return False
    return True


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _lines(path: Path, file: TextIO) -> Iterator[tuple[str, str]]:
    lines = (line.removeprefix("\ufeff") for line in file)  # Joined files keep their marks.
    return ((f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip())


def _row(place: str, source: str, value: Any) -> Row:
    if re.search("[\udc80-\udcff]", source):
        return Row(place, None, f"{place} is not UTF-8 text. Save the file as UTF-8.")
    if _is_too_deep(value):
        return Row(place, None, f"{place} is nested more than {MOST_NESTING} deep")
    if isinstance(value, dict):
        value = {_key(key): each for key, each in value.items()}
    return Row(place, value)


def _json(path: Path, file: TextIO, start: str) -> Iterator[Row]:
    if start.startswith("[") or re.match(r"\{\s*\n", start):  # One value over many lines, perhaps.
        text = file.read()
        with suppress(json.JSONDecodeError, RecursionError):
            whole = json.loads(text)
            for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
                yield _row(f"{path}, item {number}", json.dumps(value, ensure_ascii=False), value)
            return
        if not re.match(r"\[.*\]\s*\n\s*\S", start):  # Its first line is no value by itself.
            parse_json(text, path)
        file.seek(0)
    for place, line in _lines(path, file):
        try:
            yield _row(place, line, parse_json(line, place))
        except ValueError as error:
            yield Row(place, None, str(error))


def _header(path: Path, top: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Finds a table's header, and returns the number of lines above it, its delimiter and its
    names.
    """

    def names_in(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        return list(map(_key, cells))

    delimiters = DELIMITERS if path.suffix.lower() == ".csv" else "\t" + DELIMITERS
    candidates = [
        (above, delimiter, names)
        for above, line in enumerate(top)
        for delimiter in delimiters
        if {*columns}.intersection(names := names_in(line, delimiter))
    ]
    if not candidates:
        wanted = "text" if "text" in columns else "prompt"
        raise ValueError(f"{path} has no header with a column named {wanted}")
    above, delimiter, names = min(candidates, key=lambda each: (each[0], -len(each[2])))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}")
    return above, delimiter, names


def _table(path: Path, file: TextIO, columns: Collection[str]) -> Iterator[Row]:
    top = list(islice(file, LINES_ABOVE_HEADER))
    above, delimiter, names = _header(path, top, columns)
    lines: list[str] = []  # of the row that is being read

    def noted() -> Iterator[str]:
        for line in chain(top[above + 1 :], file):
            lines.append(line)
            yield line

    csv.field_size_limit(1 << 30)
    is_lone = len(names) == 1
    reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=not is_lone, strict=True)
    while True:
        place = f"{path}, line {above + 2 + reader.line_num}"
        lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"{place} has a quote that is not closed or doubled ({error})"
            if len(lines) > 1:
                raise ValueError(fault) from None
            if not is_lone and delimiter != "\t":
                yield Row(place, None, fault)
                continue
            cells = lines[0].split(delimiter)  # Such files are seldom quoted, so it is text.
        if is_lone:  # Nobody quotes the commas of a lone column by hand.
            cells = [delimiter.join(cells)] if any(cells) else []
        source = "".join(lines)
        if any(map(str.strip, cells[len(names) :])):
            advice = f"put quotes round text with {delimiter!r}"
            yield Row(place, None, f"{place} has more cells than the header; {advice}")
        elif given := _given(names, cells, source):
            yield _row(place, source, given)


def _given(names: list[str], cells: list[str], source: str) -> dict[str, Cell]:
    def text(name: str, cell: str) -> str:
        is_quoted = '"{}"'.format(cell.replace('"', '""')) in source
        return cell if is_quoted and name in TEXT_COLUMNS else cell.strip()

    pairs = zip(names, cells, strict=False)
    return {name: Cell(kept) for name, cell in pairs if (kept := text(name, cell))}
