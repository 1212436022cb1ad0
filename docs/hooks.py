"""MkDocs hooks that bring the README, the changelog and the examples into the site.

Those files lie outside docs/. Pages link to them by their paths in the repository, so that the
Markdown can be read without the site. These hooks give each a page, and point the links there.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PAGE_OF = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md": "CONTRIBUTING.md",
    **{path: f"example-{path.stem}.md" for path in EXAMPLES},
}
SOURCE_OF = {page: path for path, page in PAGE_OF.items()}
CODE_OR_LINK = re.compile(r"(?s)```.*?```|\]\((?!https?:)(?P<path>[^)#\s]+)")
SAVED_BLOCK = re.compile(r"<!-- file: (\S+) -->\n```python")


def on_files(files, config):
    for path, page in PAGE_OF.items():
        text, inclusion = path.read_text("utf-8"), InclusionLevel.INCLUDED
        if path in EXAMPLES:
            text = f"# examples/{path.name}\n\n```python\n{text}```\n"
            inclusion = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=text, inclusion=inclusion))
    return files


def on_page_markdown(markdown, page, config, files):
    folder = SOURCE_OF.get(page.file.src_uri, DOCS / page.file.src_uri).parent

    def relink(match):
        if match["path"] is None:
            return match[0]
        target = (folder / match["path"]).resolve()
        return f"]({PAGE_OF.get(target) or os.path.relpath(target, DOCS)}"

    # A block that later commands use as a file gets that file's name as its title.
    return SAVED_BLOCK.sub(r'```python title="\1"', CODE_OR_LINK.sub(relink, markdown))
