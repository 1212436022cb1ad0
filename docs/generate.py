"""Writes the parts of the manual that come from the code: `python docs/generate.py`."""

import inspect
import re
from pathlib import Path

import minipallas as pl
from minipallas import tpu, triton
from minipallas.core import deprecation, errors
from minipallas.tools.workbench import matrix

DOCS = Path(__file__).parent
FACES = {"pl": pl, "pltpu": tpu, "plt": triton}
CHIPS = {"TPU": ["v4", "v5e", "v5p", "v6e", "7x"], "GPU": ["sm80", "sm90", "sm100", "rocm"]}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def differences(target, base):
    """The rows in which `target` differs from `base`, with those that differ alike together."""
    groups = {}
    for row in sorted({*target.matrix.rows, *base.matrix.rows}):
        own, other = (each.matrix.rows.get(row, frozenset()) for each in (target, base))
        if own != other:
            change = tuple(", ".join(matrix.dtype_names(x)) for x in (own - other, other - own))
            groups.setdefault(change, []).append(row)
    return [(", ".join(rows), *change) for change, rows in groups.items()]


def matrices():
    parts = []
    for names in CHIPS.values():
        targets = list(map(pl.get_target, names))
        for before, target in zip([None, *targets], targets):
            parts.append(f"## {target.label}")
            parts.append(f"It is {matrix.status(target)}. Dtypes: {matrix.held_dtypes(target)}.")
            if before is None:
                parts.append(table(["Ops", "Native in"], matrix.grouped_rows(target)))
            elif rows := differences(target, before):
                parts.append(f"Its ops are those of {before.label}, except:")
                parts.append(table(["Ops", "Also native in", "Not native in"], rows))
            else:
                parts.append(f"Its ops are those of {before.label}.")
    return "\n\n".join(parts)


def catalogue():
    parts = []
    for error in errors.catalogue():
        bases = [base.__name__ for base in error.__bases__ if base is not errors.MinipallasError]
        template = " ".join(error.template.split())
        parts += [f"### {error.__name__}", inspect.getdoc(error)]
        parts.append(f"`{template}`. It is also a {code(bases)}.")
    return "\n\n".join(parts)


def names():
    own = {error.__name__ for error in (errors.MinipallasError, *errors.catalogue())}
    working = [
        (f"`{x}`", code(n for n in face.__all__ if n not in own)) for x, face in FACES.items()
    ]
    old = [(f"`{name}`", f"`{new}`") for name, new in sorted(deprecation.NEW_SPELLINGS.items())]
    missing = [
        (f"`{prefix}.{name}`", value._remedy or "Use upstream Pallas.")
        for prefix, face in FACES.items()
        for name, value in sorted(vars(face).items())
        if isinstance(value, deprecation.Unimplemented)
    ]
    parts = [
        "These work:",
        table(["Module", "Names"], working),
        "These old spellings work, with a `DeprecationWarning`:",
        table(["Old", "New"], old),
        "These exist, and any use is an `OutOfScopeError`:",
        table(["Name", "What to do"], missing),
    ]
    return "\n\n".join(parts)


def pages():
    """The text that each page should have. What is generated lies between two markers."""
    sections = {"matrix.md": matrices, "errors.md": catalogue, "compatibility.md": names}
    for name, section in sections.items():
        start, rest = re.split(r"(?<=<!-- generated -->\n)", (DOCS / name).read_text("utf-8"))
        yield DOCS / name, f"{start}\n{section()}\n\n{rest[rest.index('<!-- end -->') :]}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
