"""Refusing tables that can be read, but probably not as they were meant. `ddc.dataset` resolves each ambiguity."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import numpy as np

from ddcompile.decoding import CODE_PAGES
from ddcompile.errors import DataError
from ddcompile.model.variables import Variable, spelling
from ddcompile.tables.blocks import Block, Column, to_arrow
from ddcompile.tables.cells import Notation, case_counts, unquoted
from ddcompile.tables.distinct import factorize
from ddcompile.tables.measurements import read_column
from ddcompile.tables.schema import Schema, letters

_SHORTEST_GUARDED = 4  # letters; most shorter names are one edit from some other word
_ROUNDING = 0.1  # standard deviations of a column, by which its sum or mean as shown may be off
_FAR_BEYOND = 1.5  # times a column's largest number; the next in a numbering stays below
_FEWEST_ROWS = 10  # among which it is odd that a whole row's values never recur
_INDEX = re.compile(r"\[[^\]]*\]$")
_DIGITS = re.compile(r"\d")
# The text that pandas.read_csv turns into NaN, as far as anyone names a state so.
_PANDAS_NULLS = ("None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "#N/A", "#NA", "<NA>")
_SURE_COUNTS = re.compile(r"n|counts?|cnt|freqs?|frequency|frequencies|(n|num)(cases|obs)|countstar")
# These also name measurements, so they count only where no row repeats. #, 0 and len: Hugin, pandas, Polars.
_LIKELY_COUNTS = re.compile(
    r"#|w|wts?|0|len|size|total|num(ber)?(of.*)?|.*(counts?|freq|weights?)|proportion|tally|times|occurrences|"
    r"(n|num)?(cases|observations|people|persons|patients|respondents|subjects|individuals)"
)
_TOTALS = re.compile(r"(grand|sub)?(totals?|totale|totaal|sums?|summe|somme|suma|gesamt|mean|average)")


def _remedy(column: object, variable: str | None) -> str:
    return f"ddc.dataset(table, columns={{{column!r}: {variable!r}}}) or --column '{column}={variable or ''}'"


def refuse_near_misses(
    schema: Schema, others: Sequence[str], matched: Collection[str], file: str | None
) -> None:
    """A misspelt column would be carried along while its evidence went unused."""
    if not others:
        return
    # Names one edit apart have equal halves at their front or at their back, so few pairs are compared.
    suspects: dict[object, list[tuple[str, str]]] = {}
    for column in others:
        text = _folded(column)
        halves = (key for change in (-1, 0, 1) for key in _halves(text, len(text) + change))
        for key in (letters(column), _INDEX.sub("[]", text), *halves):
            suspects.setdefault(key, []).append((column, text))
    # Absent variables come first, since one of them is the likelier to be meant.
    for name in sorted(schema.network.names, key=matched.__contains__):
        text = _folded(name)
        close = suspects.get(_INDEX.sub("[]", text), []) if _INDEX.search(text) else []
        if not close and name not in matched:
            pairs = (pair for key in _halves(text, len(text)) for pair in suspects.get(key, ()))
            close = suspects.get(letters(name)) or [pair for pair in pairs if _misspelt(pair[1], text)]
        for column, _ in close:
            if name not in schema.targets and not schema.claim(column):
                raise DataError(
                    f"the model has no such variable; did you mean {name!r}? If so, say {_remedy(column, name)}. "
                    "If not, leave the variable out: None, or nothing after the =",
                    column=column,
                    file=file,
                )


def refuse_garbled(schema: Schema, others: Sequence[str], matched: Collection[str], file: str | None) -> None:
    """A name that was read in the wrong code page would be carried along while its evidence went unused."""
    accented = [column for column in others if not column.isascii() and not schema.claim(column)]
    if file is None or not accented:
        return
    columns = {saved: column for column in accented for saved in _as_saved(column)}
    for name in schema.network.names:
        if name.isascii() or name in matched or name in schema.targets:
            continue
        if same := _as_saved(name) & columns.keys():
            column = columns[min(same)]
            raise DataError(
                f"this looks like {name!r}, read in the wrong encoding. If so, name the file's with encoding=. "
                f"If not, say {_remedy(column, None)}",
                column=column,
                file=file,
            )


def _as_saved(name: str) -> set[bytes]:
    """Its bytes in each code page that can spell it."""
    saved = {page: name.encode(page, "ignore") for page in CODE_PAGES}
    return {data for page, data in saved.items() if data.decode(page, "ignore") == name}


def refuse_wide(schema: Schema, others: Sequence[str], file: str | None) -> None:
    """A long table has no column for one step of a variable, whose evidence would go unused."""
    for column in others:
        stem, _, step = column.rpartition("[")
        if step.rstrip("]").isdecimal() and (claim := schema.claim(stem)):
            raise DataError(
                f"a model with an open loop takes a long table, with a row for each step and one column "
                f"{claim[1].name}; for a column at each step, use model.unroll(steps)",
                column=column,
                file=file,
            )


def _folded(name: str) -> str:
    text = spelling(unquoted(name))
    return text if isinstance(text, str) else name.strip()


def _halves(text: str, length: int) -> tuple[object, object]:
    # A gap in the middle leaves room for two swapped letters.
    half = (length - 1) // 2
    return (length, 0, text[:half]), (length, 1, text[len(text) - half :])


def _misspelt(column: str, name: str) -> bool:
    """Whether the Damerau-Levenshtein distance is at most one. A difference in digits is meant."""
    if len(name) < _SHORTEST_GUARDED or _DIGITS.sub("", column) == _DIGITS.sub("", name):
        return False
    differences = (i for i, (a, b) in enumerate(zip(column, name, strict=False)) if a != b)
    at = next(differences, min(len(column), len(name)))
    left, right = column[at:], name[at:]
    return right in (left[1:], left[1::-1] + left[2:]) or right[1:] in (left, left[1:])


def refuse_lost_state(variable: Variable, block: Block, position: int) -> None:
    """A pandas column with NaN in it, and never the state `None`, has probably had the one made of the other."""
    if block.index is None or block.options.missing is not None:
        return
    if not (states := [state for state in _PANDAS_NULLS if state in variable.matcher.exact]):
        return
    import pandas as pd

    cells = pd.Series(block.columns[position], dtype=block.columns[position].dtype)
    nulls = np.flatnonzero(cells.isna())
    values = cells.cat.categories if cells.dtype == "category" else cells
    if len(nulls) and cells.iloc[nulls[0]] is not None and not values.isin(states).any():
        raise block.error(
            f"this cell is null and none is {states[0]!r}, which pandas reads as null. Pass the file's path, or read "
            "it with keep_default_na=False. If the nulls are unobserved, say ddc.dataset(table, missing=[None])",
            int(nulls[0]),
            str(block.names[position]),
        )


def refuse_stray_rows(blocks: Sequence[Block], variables: Mapping[int, Variable], states: np.ndarray) -> None:
    """With no model to reject them, the words of a second header or a closing note would become states.

    `variables` go by their columns' positions, and their `states` have axes (variable, row).
    """
    columns = list(variables)

    def lone_words(row: int) -> list[int]:
        return [
            at
            for at, (variable, line) in enumerate(zip(variables.values(), states, strict=True))
            if line[row] >= 0
            and not variable.bins
            and isinstance(variable.states[line[row]], str)
            and np.count_nonzero(line == line[row]) == 1
        ]

    def refuse(block: Block, row: int, at: int, kind: str, cure: str) -> NoReturn:
        name, variable = block.names[columns[at]], variables[columns[at]]
        raise block.error(
            f"{variable.states[states[at, row]]!r:.60} is in no other row, and this one looks like {kind}. "
            f"If so, {cure}. If it is a case, say {_remedy(name, variable.name)}",
            row % len(block),
            str(name),
        )

    first, *_, last = [block for block in blocks if len(block)] * 2
    if states.shape[1] >= _FEWEST_ROWS and 1 < len(columns) == len(lone_words(0)):
        refuse(first, 0, 0, "a header", "delete whichever of the two is not the names")
    if len(columns) > 1 and np.count_nonzero(states[:, -1] >= 0) == 1:
        for at in lone_words(-1):
            refuse(last, -1, at, "a note", "delete it")


def refuse_totals(last: Block, labelled: Mapping[int, str | None]) -> None:
    """A spreadsheet's closing row of totals would be learnt from as one more case.

    Its label is in one of the `labelled` columns, which go by position and have their variables' names, if any.
    A word alone is no proof: a loss may be total, and a rating average. So the row's numbers must bear it out,
    unless the rows that they would sum are in earlier blocks.
    """
    for position, variable in labelled.items() if len(last) > 1 else ():
        labels = last.columns[position]
        (label,) = to_arrow(labels[-1:]).to_pylist()
        if (
            isinstance(label, str)
            and _TOTALS.fullmatch(letters(label)[0])
            and to_arrow(labels).to_pylist().count(label) == 1
            and (last.start or any(_ends_in_summary(column, last.notation) for column in last.columns))
        ):
            column = last.names[position]
            raise last.error(
                f"{label!r} looks like a summary of the rows above. If so, delete this row. "
                f"If it is a case, say {_remedy(column, variable)}",
                len(last) - 1,
                str(column),
            )


def _ends_in_summary(column: Column, notation: Notation) -> bool:
    """Whether its last number is the sum or the mean of the others, or far beyond them, as a sum of some would be."""
    numbers = read_column(Variable("", ()), column, notation)[0]
    above = numbers[:-1][np.isfinite(numbers[:-1])]
    if not (len(above) and np.isfinite(end := numbers[-1])):
        return False
    miss = min(abs(end - above.sum()), abs(end - above.mean()))
    return bool(miss < _ROUNDING * above.std() or abs(end) > _FAR_BEYOND * abs(above).max())


def refuse_unused_counts(block: Block, unexplained: Sequence[int], repeats: bool) -> None:
    """A frequency table would be learnt from as one case a row. `repeats` tells whether any two rows agree."""
    for position in unexplained if len(block) else ():
        column = block.names[position]
        name = letters(column)[0] or str(column)
        if _SURE_COUNTS.fullmatch(name) or (
            _LIKELY_COUNTS.fullmatch(name) and not repeats and len(block) > 1
        ):
            values, codes = factorize([block.columns[position]])
            counts = case_counts(values, block.notation.in_column(values))[codes]
            numbering = len(counts) > 2 and counts[0] in (0, 1) and (np.diff(counts) == 1).all()
            if (counts >= 0).all() and (counts != 1).any() and not numbering:
                raise DataError(
                    f"this looks like the number of cases in each row. If so, give counts={column!r} or --counts. "
                    f"If each row is one case, say {_remedy(column, None)}",
                    column=str(column),
                    file=block.file,
                )
