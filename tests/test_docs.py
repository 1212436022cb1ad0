"""The manual's code runs, its links lead somewhere, and its generated parts are current."""

import re

import pytest

from docs import generate
from tests.helpers import ROOT, python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if re.search("```(python|console)", page.read_text("utf-8"))]


@pytest.mark.compilers
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    """A reader has one device, unless the page itself asks for more."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    python("-m", "tests.docs_runner", page, cwd=tmp_path, JAX_NUM_CPU_DEVICES="1")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.quick
def test_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages() if path.read_text("utf-8") != text]
    assert not stale, "run `make docs`"


def test_each_example_is_in_the_reference():
    assert set(generate.EXAMPLES) - {title for _, title, _ in generate.reference_entries()} == {
        "setup"
    }


def test_each_public_docstring_gives_its_arguments():
    for _, title, value in generate.reference_entries():
        signature = generate.arguments(value)
        # Leave out the heading, the signature and the example, which name the arguments anyway.
        text = generate.entry(title, value).partition("```")[0].split("\n\n", 2)[-1]
        for name in signature.parameters if signature else ():
            assert re.search(rf"`[^`]*\b{name}\b[^`]*`", text), f"{title} omits {name}"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("demo", "Triton on sm_90"),
        ("switching", "TPU v6e"),
        ("prototyping", "right values"),
        ("gradients", "matches"),
        ("porting", "tiled"),
    ],
)
def test_examples_run(name, words):
    assert words in python(ROOT / "examples" / f"{name}.py").stdout
