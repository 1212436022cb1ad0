"""The Python in a Jupyter notebook."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..text import tool_error

# Cell magics whose cell is still Python.
_PYTHON_CELLS = re.compile(r"\s*%%(time|timeit|capture|prun)\b")
# A line that is IPython's: a magic or a shell command, perhaps assigned, or a request for help.
_COMMAND = r"(?:(?:\w+ *= *)?(?:%%?[A-Za-z]|![^=])|(?:pip|conda) +\w)(?:.*\\\n)*.*"
_MAGIC = re.compile(rf"(?m)^([ \t]*)({_COMMAND}|\?*[\w.]+\?+|\?+[\w.]+)$")
_TIMED = re.compile(r"(?m)^([ \t]*(?:\w+ *= *)?)%time(?:it)?(?: +-[nrp] *\d+| +-[qotc]+)* +(?!-)")


def as_python(source: str) -> str:
    """A cell with `0` for each line that only IPython takes. Every line keeps its length."""
    return _MAGIC.sub(lambda line: line[1] + "0" + re.sub(".", " ", line[2][1:]), source)


def as_program(source: str) -> str:
    """`as_python`, but what a magic only times is kept."""
    return as_python(_TIMED.sub(r"\1", source))


@dataclasses.dataclass(frozen=True)
class Notebook:
    """The sources of a notebook's code cells, by their numbers among all the cells, from 1.

    Attributes:
        cells: those that run as Python.
        others: those that a cell magic takes, such as `%%writefile` or `%%bash`.
    """

    text: str
    cells: dict[int, str]
    others: dict[int, str]

    @classmethod
    def parse(cls, data: bytes, path: Path) -> Notebook:
        try:
            text = data.decode("utf-8-sig")
            sources = {
                number: "".join(cell["source"])
                for number, cell in enumerate(json.loads(text)["cells"], 1)
                if cell["cell_type"] == "code"
            }
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            problem = f"is not a notebook of format 4 ({type(error).__name__}: {error})"
            raise tool_error(path, problem) from None
        is_python = {
            n: not x.lstrip().startswith("%%") or _PYTHON_CELLS.match(x) for n, x in sources.items()
        }
        cells = {number: x for number, x in sources.items() if is_python[number]}
        return cls(text, cells, {number: x for number, x in sources.items() if number not in cells})

    def with_cells(self, changed: Mapping[int, str]) -> str:
        """The notebook's text with the `changed` sources, and all else as it was."""
        text = self.text
        cells = _members(text, _member_spans(text, text.index("{"))["cells"][0])
        for number in sorted(changed, reverse=True):
            start, end = _member_spans(text, cells[number - 1][0])["source"]
            text = text[:start] + _spelt_like(text[start:end], changed[number]) + text[end:]
        return text


def _members(text: str, start: int) -> list[tuple[int, int]]:
    """Where each element of the JSON array at `start` is; for an object, each key and value."""
    spans, position, between = [], start + 1, re.compile(r"[\s,:]*")
    while text[position := between.match(text, position).end()] not in "]}":  # type: ignore[union-attr]
        spans.append((position, position := json.JSONDecoder().raw_decode(text, position)[1]))
    return spans


def _member_spans(text: str, start: int) -> dict[Any, tuple[int, int]]:
    spans = _members(text, start)
    return {json.loads(text[slice(*key)]): value for key, value in zip(spans[::2], spans[1::2])}


def _spelt_like(old: str, source: str) -> str:
    """`source` as JSON, in the layout of `old`. Lines that it has keep their spelling."""
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=old.isascii())
    spans = _members(old, 0)
    before = [json.loads(old[slice(*span)]) for span in spans]
    after = re.findall(r"[^\n]*\n|[^\n]+", source)
    # What follows each line, up to the next. The last one gets what the one before it has.
    commas = [old[end:start] for (_, end), (start, _) in itertools.pairwise(spans)]
    commas.append(commas[-1] if commas else f",{old[1 : spans[0][0]]}")
    pieces: list[str] = []
    for kind, first, end, start, stop in difflib.SequenceMatcher(
        None, before, after, autojunk=False
    ).get_opcodes():
        for offset, line in enumerate(after[start:stop]):
            like = max(min(first + offset, end - 1), 0)
            is_kept = kind == "equal"
            pieces += (
                old[slice(*spans[like])]
                if is_kept
                else json.dumps(line, ensure_ascii=old.isascii()),
                commas[like],
            )
    return old[: spans[0][0]] + "".join(pieces[:-1]) + old[spans[-1][1] :]
