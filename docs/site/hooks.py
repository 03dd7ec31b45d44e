"""MkDocs hooks that let one set of Markdown files be read both in the repository and as a site.

README.md, CHANGELOG.md and CONTRIBUTING.md become pages, and so does each source file or folder that a page links to.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
ROOT_PAGES = "README.md", "CHANGELOG.md", "CONTRIBUTING.md"
SEARCHED_LAST = "CHANGELOG.md", "CONTRIBUTING.md", "api.md", "supported-models.md"  # the guides come first
# Code is matched only so that it is skipped.
CODE_OR_LINK = re.compile(r"^ *```.*?^ *```|`[^`\n]+`|\]\((?!\w+:)(?P<path>[^)#\s]+)", re.DOTALL | re.MULTILINE)


def on_files(files, config):
    def site_path(target):
        """The place on the site of a file in the repository. A source file gets its page at the first link to it."""
        if target.is_relative_to(DOCS) and files.get_file_from_path(uri := target.relative_to(DOCS).as_posix()):
            return uri
        name = target.relative_to(ROOT).as_posix()
        if name in ROOT_PAGES:
            return name
        uri = f"source/{name}.md"
        if target.exists() and not files.get_file_from_path(uri):  # MkDocs reports the link to a missing one
            add(uri, source_page(target), target.parent, InclusionLevel.NOT_IN_NAV)
        return uri

    def add(uri, text, folder, inclusion=InclusionLevel.INCLUDED):
        """Add or replace a page, whose links start from `folder`."""

        def relink(match):
            if not match["path"] or not (target := (folder / match["path"]).resolve()).is_relative_to(ROOT):
                return match[0]
            return "](" + os.path.relpath(site_path(target), Path(uri).parent)

        if old := files.get_file_from_path(uri):
            files.remove(old)
        files.append(File.generated(config, uri, content=CODE_OR_LINK.sub(relink, text), inclusion=inclusion))

    for page in [*(ROOT / name for name in ROOT_PAGES), *DOCS.glob("*.md")]:
        add(page.name, page.read_text(encoding="utf-8"), page.parent)
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri in SEARCHED_LAST:
        page.meta["search"] = {"boost": 0.1}
    return markdown


def source_page(path):
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not re.match(r"\.|__pycache__|.*\.egg-info", each.name))
        body = "\n".join(f"- [`{name}`]({path.name}/{name})" for name in names)
    else:
        body = f"````{path.suffix[1:] or 'text'}\n{path.read_text(encoding='utf-8')}````"
    return f"---\nsearch: {{exclude: true}}\n---\n# {path.relative_to(ROOT).as_posix()}\n\n{body}\n"
