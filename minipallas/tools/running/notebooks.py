"""The Python in a Jupyter notebook."""

from __future__ import annotations

import dataclasses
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
    """`cells` has the source of each Python cell, by its number among all the cells, from 1."""

    text: str
    cells: dict[int, str]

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
        return cls(text, {number: x for number, x in sources.items() if is_python[number]})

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
    known = {json.loads(old[slice(*span)]): old[slice(*span)] for span in spans}
    lines = re.findall(r"[^\n]*\n|[^\n]+", source)
    spelt = (known.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in lines)
    before = old[1 : spans[0][0]]
    comma = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{before}"
    return f"[{before}{comma.join(spelt)}{old[spans[-1][1] :]}"
