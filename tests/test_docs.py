"""The manual's snippets run, and its links lead somewhere."""

import json
import os
import re
import shlex
from dataclasses import fields

import pytest

from ringspan.options import Options
from ringspan_patches.commands import plan
from tests.support.files import ROOT, save_tiny_model

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(*languages):
    found = (re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for text in PAGES.values())
    return [code for page in found for language, code in page if language in languages]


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
    fresh_ranks(2, run_scripts, [code.replace("HuggingFaceTB/SmolLM2-135M", str(model)) for code in scripts], tmp_path)
    assert (tmp_path / "trained/model.safetensors").exists()


def test_fragments_parse():
    for code in blocks("python"):
        assert compile(code, "snippet", "exec")
    for code in blocks("json"):
        assert json.loads(code if code.startswith("{") else f"{{{code}}}")


def test_the_readmes_plan_command_runs(model, capsys):
    (line,) = re.findall(r"^ringspan plan \S+ (.*)$", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert plan.main([str(model), *shlex.split(line, comments=True)]) == 0
    assert "zigzag" in capsys.readouterr().out


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_option_is_documented():
    listed = re.findall(r"^\| `(\w+)` \|", PAGES[ROOT / "docs/options.md"], re.MULTILINE)
    assert listed == [field.name for field in fields(Options)]
