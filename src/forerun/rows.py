"""Streams the rows of a file that people make: lines of text, JSON Lines, a JSON list, or CSV."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from forerun.files import encoding_of, parse_json, refuse_lfs_pointer

JSON_SUFFIXES, TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
PROMPT_COLUMNS = frozenset({"prompt", "messages", "prompt_token_ids"})
DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20  # such as a title, or Excel's "sep=;"


class Cell(str):
    """A value from CSV, which is text whatever it means."""


class Row(NamedTuple):
    place: str
    value: Any  # Of an object or a CSV row, a dict whose keys are in lower case, with underscores.
    fault: str = ""  # if it cannot be read


def read_rows(path: Path) -> Iterator[Row]:
    """A fault that leaves the later rows in doubt is raised; any other comes with its row."""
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
                yield from _table(path, file)
            elif suffix in JSON_SUFFIXES or re.match(r'(\[\s*)?\{\s*"|\[\s*"', start):
                yield from _json(path, file, start)
            else:
                yield from (_row(place, line, line.rstrip()) for place, line in _lines(path, file))
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid {encoding.upper()}: {error}") from None


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _lines(path: Path, file: TextIO) -> Iterator[tuple[str, str]]:
    return ((f"{path}, line {n}", line) for n, line in enumerate(file, 1) if line.strip())


def _row(place: str, source: str, value: Any) -> Row:
    if re.search("[\udc80-\udcff]", source):
        return Row(place, None, f"{place} is not UTF-8 text. Save the file as UTF-8.")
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


def _table(path: Path, file: TextIO) -> Iterator[Row]:
    top = list(islice(file, LINES_ABOVE_HEADER))
    candidates = [
        (-len(names), above, delimiter, names)
        for above, line in enumerate(top)
        for delimiter in ("\t" + DELIMITERS if path.suffix.lower() != ".csv" else DELIMITERS)
        for names in [
            [
                _key(name)
                for name in next(
                    csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
                )
            ]
        ]
        if PROMPT_COLUMNS.intersection(names)
    ]
    if not candidates:
        raise ValueError(f"{path} has no header with a column named prompt")
    _, above, delimiter, names = min(candidates, key=lambda each: (each[1], each[0]))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}")
    csv.field_size_limit(1 << 30)
    reader = csv.reader(
        chain(top[above + 1 :], file), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        place = f"{path}, line {above + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(
                f"{place} has a quote that is not closed or doubled ({error})"
            ) from None
        if len(names) == 1:  # Nobody quotes the commas of a lone column by hand.
            cells = [f"{delimiter} ".join(cells)] if any(cells) else []
        if any(map(str.strip, cells[len(names) :])):
            fault = (
                f"{place} has more cells than the header; put quotes round text with {delimiter!r}"
            )
            yield Row(place, None, fault)
        elif given := {n: Cell(c.strip()) for n, c in zip(names, cells, strict=False) if c.strip()}:
            yield _row(place, "".join(cells), given)
