"""Writes the parts of the manual that come from the code: `python docs/generate.py`."""

import enum
import importlib
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import minipallas as pl
from minipallas import lowering, tpu, tpu_sc, triton
from minipallas.core import errors
from minipallas.core.language import deprecation
from minipallas.tools.check import verdicts as check
from minipallas.tools.workbench import matrix

DOCS = Path(__file__).parent
PUBLIC_MODULES = {"pl": pl, "pltpu": tpu, "plsc": tpu_sc, "plt": triton}
CHIPS = {
    "TPU": ["v4", "v5e", "v5p", "v6e", "7x"],
    "GPU": ["sm75", "sm80", "sm90", "sm100", "sm120", "rocm"],
}


def read_examples():
    """The code of each example in api_examples.py, by the title of the entry that it is for."""
    _, *cells = re.split(r"(?m)^# %% (.*)\n", (DOCS / "api_examples.py").read_text("utf-8"))
    return {title: text.strip() for title, text in zip(cells[::2], cells[1::2])}


EXAMPLES = read_examples()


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
        parts.append(f"- Message: `{template}`\n- Also caught as: {code(bases)}")
    return "\n\n".join(parts)


def names():
    own = {error.__name__ for error in (errors.MinipallasError, *errors.catalogue())}
    working = [
        (f"`{x}`", code(n for n in module.__all__ if n not in own))
        for x, module in PUBLIC_MODULES.items()
    ]
    old = [(f"`{name}`", f"`{new}`") for name, new in sorted(deprecation.NEW_SPELLINGS.items())]
    missing = [
        (f"`{prefix}.{name}`", value._remedy or "Use upstream Pallas.")
        for prefix, module in PUBLIC_MODULES.items()
        for name, value in sorted(vars(module).items())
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


def reference_entries():
    """The title and the object of each entry. What JAX defines, and the errors, have none."""
    tuning = ("profiles", "Profile"), ("autotune", "Tuned"), ("ranking", "Ranking")
    results = [
        getattr(importlib.import_module(f"minipallas.tools.tuning.{x}"), n) for x, n in tuning
    ]
    results += [check.Report, check.Result]
    seen = {id(error) for error in (errors.MinipallasError, *errors.catalogue())}
    for prefix, module in {**PUBLIC_MODULES, "lowering": lowering}.items():
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            is_own = str(getattr(value, "__module__", "")).startswith("minipallas")
            if (
                is_own
                and (inspect.isclass(value) or inspect.isfunction(value))
                and id(value) not in seen
            ):
                seen.add(id(value))
                yield prefix, f"{prefix}.{name}", value
    yield from (("Results", value.__name__, value) for value in results)


def arguments(value):
    """Those that a user gives. Classes that only minipallas makes have none."""
    made_for_users = (lowering.Graph, lowering.Rule, lowering.Target, pl.CompilerParams)
    is_result = value.__module__.startswith("minipallas.tools") and inspect.isclass(value)
    is_plain = inspect.isclass(value) and issubclass(value, enum.Enum | Warning)
    if value in made_for_users or is_result or is_plain:
        return None
    parameters = inspect.signature(value).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return inspect.Signature(bare)


def entry(title, value):
    signature = "" if arguments(value) is None else str(arguments(value))
    text, _, listed = re.split(
        r"(?m)(^(?:Args|Attributes):\n|\Z)", inspect.getdoc(value), maxsplit=1
    )
    listed, _, after = listed.partition("\n\n")
    items = (
        re.split(r":\s", x, maxsplit=1) for x in re.split(r"\n(?=\S)", textwrap.dedent(listed)) if x
    )
    bullets = "\n".join(f"- {code(names.split(', '))}: {' '.join(x.split())}" for names, x in items)
    members = f"Members: {code(value.__members__)}." if isinstance(value, enum.EnumType) else ""
    call = f"`{title}{re.sub(r' at 0x[0-9a-f]+', '', signature)}`" if signature else ""
    example = f"```python\n{EXAMPLES[title]}\n```" if title in EXAMPLES else ""
    parts = [f"### {title}", call, text.strip(), bullets, after, members, example]
    return "\n\n".join(filter(None, parts))


def reference():
    parts = ["The examples on this page share these lines:", f"```python\n{EXAMPLES['setup']}\n```"]
    for heading, entries in itertools.groupby(reference_entries(), lambda each: each[0]):
        parts.append(f"## {heading}")
        for _, title, value in entries:
            parts.append(entry(title, value))
            methods = vars(value).items() if inspect.isclass(value) else ()
            parts += [
                entry(f"{title.rpartition('.')[2]}.{name}", x)
                for name, x in methods
                if inspect.isfunction(x) and "Args:" in (x.__doc__ or "") and name[0] != "_"
            ]
    return "\n\n".join(parts)


def pages():
    """The text that each page should have. What is generated lies between two markers."""
    sections = {"matrix.md": matrices, "errors.md": catalogue, "compatibility.md": names}
    sections["api.md"] = reference
    for name, section in sections.items():
        start, rest = re.split(r"(?<=<!-- generated -->\n)", (DOCS / name).read_text("utf-8"))
        yield DOCS / name, f"{start}\n{section()}\n\n{rest[rest.index('<!-- end -->') :]}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
