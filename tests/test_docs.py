"""The manual's snippets run, and its links lead somewhere."""

import json
import os
import re

import pytest

from ringspan.__main__ import main
from tests.support.files import ROOT, save_tiny_model
from tests.support.manual import MODEL, PAGES, blocks, command


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def run_scripts(scripts, folder):
    os.chdir(folder)
    for script in scripts:
        exec(script, {})


def test_whole_scripts_run(fresh_ranks, model, tmp_path):
    scripts = [code for code in blocks("python") if code.startswith("# torchrun")]
    assert len(scripts) >= 2
    fresh_ranks(2, run_scripts, [code.replace(MODEL, str(model)) for code in scripts], tmp_path)
    assert (tmp_path / "trained/model.safetensors").exists()


def test_fragments_parse():
    for code in blocks("python"):
        assert compile(code, "snippet", "exec")
    for code in blocks("json"):
        assert json.loads(code if code.startswith("{") else f"{{{code}}}")


def test_the_readmes_plan_command_runs(model, capsys):
    assert main(["plan", str(model), *command(r"ringspan plan \S+", PAGES[ROOT / "README.md"])]) == 0
    assert "zigzag" in capsys.readouterr().out


def links(page):
    """The file and the anchor of each link and image."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page])
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in links(page):
            assert file.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(file), f"{page.name} links to {file.name}#{anchor}"


def test_the_readme_lists_every_page():
    assert PAGES.keys() - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_every_image_is_shown():
    shown = {page.parent / file for page, text in PAGES.items() for file in re.findall(r"!\[.*?\]\((.*?)\)", text)}
    assert set((ROOT / "docs/images").iterdir()) == shown
