"""The pages of the manual, and the code in them."""

import re
import shlex

from tests.support.files import ROOT

PAGES = {
    page: page.read_text()
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
}
TUTORIAL = PAGES[ROOT / "docs/tutorial.md"]
MODEL = "HuggingFaceTB/SmolLM2-135M"


def blocks(language, pages=None):
    found = (re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for text in pages or PAGES.values())
    return [code for page in found for kind, code in page if kind == language]


def section(page, heading):
    """The text from a heading to the next one of the second level."""
    return PAGES[ROOT / page].split(f"\n{heading}\n")[1].partition("\n## ")[0]


def command(start, text):
    """The arguments of the one command in `text` that starts so."""
    (arguments,) = re.findall(rf"^{start} (.*)$", text, re.MULTILINE)
    return shlex.split(arguments, comments=True)
