"""Labels in text files: in the samples' order, or by the names of images."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath

from pyqpipe.samples.raw import classes_of
from pyqpipe.samples.rows import (
    SURPLUS,
    Row,
    class_number,
    has_header,
    lines_of,
    read_table,
    read_unfenced,
    without_total,
)
from qpipe_dialect.errors import Error

# The first that a table has counts.
LABEL_COLUMNS = ("label", "labels", "labelid", "class", "classid", "target", "y")
_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagename", "imagepath", "imageid")


def first_column(rows: Sequence[Row], names: Iterable[str]) -> str | None:
    present = {name for _, row in rows for name in row}
    return next((name for name in names if name in present), None)


def read_in_order(path: Path) -> list[int]:
    """A number on each line, or all on one line, or a table with a column of labels."""
    text = read_unfenced(path)
    cells = [(number, line.strip("[],;\"' \t")) for number, line in lines_of(text) if not line.startswith("#")]
    cells = [(number, cell) for number, cell in cells if cell]
    if len(cells) == 1:
        cells = [(cells[0][0], cell.strip("\"'")) for cell in re.split(r"[,;\s]+", cells[0][1])]
    if any(class_number(cell) is None for _, cell in cells) and has_header(text, LABEL_COLUMNS):
        rows = read_table(path, (*LABEL_COLUMNS, *_FILE_COLUMNS), [])
        if files := first_column(rows, _FILE_COLUMNS):
            raise Error(
                f"{path} gives labels by its column `{files}`, and its order may not be the samples'. "
                "Put it in the folder of images as labels.csv, or give only the labels, in order."
            )
        label = first_column(rows, LABEL_COLUMNS) or "label"
        cells = [(number, row.get(label, "").rstrip(",;")) for number, row in without_total(path, rows, label, [])]
    labels = []
    for number, cell in cells:
        if (value := class_number(cell)) is None:
            raise Error(f"{path}, line {number}: {cell[:40]!r} is no integer. Put one class number a line.")
        labels.append(value)
    return labels


def _folded(name: str) -> str:
    """Systems differ in their slashes, in how they store accents, and in whether case counts."""
    return PurePosixPath(unicodedata.normalize("NFKC", name).casefold().replace("\\", "/")).as_posix()


def _rows_of(names: list[str], folder: str, rows: list[Row], column: str) -> list[list[Row]]:
    """The rows for each image. A looser way of writing a name counts only if it fits no other image."""

    def inside(name: str) -> str:
        return f"/{_folded(name)}".rpartition(f"/{_folded(folder)}/")[2]

    def bare(name: str) -> str:
        return _folded(name).rpartition("/")[2]

    ways: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
        (str, str),
        (_folded, _folded),
        (_folded, inside),
        (bare, _folded),
        (lambda name: _folded(name).rpartition(".")[0], _folded),
    ]
    found: list[list[Row]] = [[] for _ in names]
    for of_image, of_row in ways:
        keys, by_key = list(map(of_image, names)), defaultdict(list)
        for row in rows:
            by_key[of_row(row[1].get(column, ""))].append(row)
        counts = Counter(keys)
        for own, key in zip(found, keys, strict=True):
            own += by_key.pop(key, []) if counts[key] == 1 and not own else []
        rows = [row for left in by_key.values() for row in left]
        if all(found):
            break
    return found


def _columns(rows: list[Row], names: list[str]) -> tuple[str, str]:
    """Those of the files and of the labels. Of two columns without those names, their contents tell."""
    files, label = first_column(rows, _FILE_COLUMNS), first_column(rows, LABEL_COLUMNS)
    present = list(dict.fromkeys(name for _, row in rows for name, cell in row.items() if cell and name != SURPLUS))
    if not files:
        suffixes = tuple({PurePosixPath(name).suffix.lower() for name in names})
        files = next(
            (name for name in present if any(row.get(name, "").lower().endswith(suffixes) for _, row in rows)), None
        )
    others = [name for name in present if name != files]
    if not label and len(others) == 1 and others[0].isdigit():
        label = others[0]
    if not rows:
        raise Error("it has no rows")
    if not files or not label:
        raise Error(f"it has no column `{'label' if files else 'file'}`. Name one so in its first line")
    return files, label


def read_by_name(
    table: Path, images: Sequence[Path], notices: list[str], classes: Sequence[str] = ()
) -> list[int] | None:
    """A label for each of the images, which lie in the table's folder; or none, with a notice of the cause."""
    rows = read_table(table, (*LABEL_COLUMNS, *_FILE_COLUMNS), notices, unnamed=True)
    if all(list(row) == ["0"] for _, row in rows):  # `cat.png 2`, as ImageNet's lists have it
        rows = [(line, dict(zip("01", row["0"].rsplit(None, 1), strict=False))) for line, row in rows]
    names, labels = [image.relative_to(table.parent).as_posix() for image in images], []
    try:
        files, label = _columns(rows, names)
        found = _rows_of(names, table.parent.resolve().name, rows, files)
        known = classes_of((row.get(label, "") for own in found for _, row in own), classes, notices)
        for name, own in zip(names, found, strict=True):
            numbers = {known[row.get(label, "")]: (line, row.get(label, "")) for line, row in own}
            if not numbers:
                raise Error(f"no row's file is {name!r}. Add one, or remove that image")
            if None in numbers:
                line, cell = numbers[None]
                raise Error(f"line {line} gives {name!r} the label {cell[:40]!r}, which is no class number. Mend it")
            if len(numbers) > 1:
                lines = " and ".join(str(line) for line, _ in list(numbers.values())[:2])
                raise Error(f"lines {lines} give {name!r} different labels. Keep one")
            labels += [number for number in numbers if number is not None]
    except Error as error:  # Calibration needs no labels, so this stops nothing.
        notices.append(f"Ignored {table}: {error}.")
        return None
    if unused := sorted({line for line, _ in rows} - {line for own in found for line, _ in own}):
        notices.append(f"Skipped {len(unused)} row(s) of {table} that name no image, from line {unused[0]} on.")
    return labels
