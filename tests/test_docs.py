"""The manual's snippets run, its links lead somewhere, and it quotes the code rightly."""

import ast
import json
import os
import re
import runpy
import shlex
import sys
from contextlib import redirect_stderr
from dataclasses import fields
from io import StringIO

import pytest
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env

from ringspan.options import Options
from ringspan_patches.commands import plan
from tests.support.files import ROOT, TEXTS, free_port, save_tiny_model

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TUTORIAL = PAGES[ROOT / "docs/tutorial.md"]
MODEL = "HuggingFaceTB/SmolLM2-135M"


def blocks(language, pages=None):
    found = (re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for text in pages or PAGES.values())
    return [code for page in found for kind, code in page if kind == language]


def command(start, text):
    """The arguments of the one command in `text` that starts so."""
    (arguments,) = re.findall(rf"^{start} (.*)$", text, re.MULTILINE)
    return shlex.split(arguments, comments=True)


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


def launch(folder, arguments):
    """One rank of `accelerate launch ARGUMENTS`. It returns what the script wrote to standard error."""
    os.chdir(folder)
    given = launch_command_parser().parse_args(arguments)
    os.environ.update(prepare_multi_gpu_env(_validate_launch_command(given)[0]))
    with redirect_stderr(StringIO()) as errors:
        runpy.run_path(given.training_script, run_name="__main__")
    return errors.getvalue()


def test_the_tutorial_runs(fresh_ranks, model, tmp_path, monkeypatch):
    train, check, enable = (code.replace(MODEL, str(model)) for code in blocks("python", [TUTORIAL]))
    train = train.replace("8192", "2048")  # as the tutorial says for a CPU
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "corpus.txt").write_text("".join(TEXTS)[:10_000], encoding="utf-8")
    (tmp_path / "train.py").write_text(train)

    exec(check, {})  # it asserts that the model is exact
    del sys.modules["train"]

    assert plan.main([str(model), *command(f"ringspan plan {MODEL}", TUTORIAL)]) == 0
    assert blocks("yaml", [TUTORIAL])[0] in (tmp_path / "ring.yaml").read_text()

    (tmp_path / "train.py").write_text(enable + train)
    on_the_cpu = "--mixed_precision", "no", "--main_process_port", str(free_port())
    errors, _ = fresh_ranks(2, launch, tmp_path, [*on_the_cpu, *command("accelerate launch", TUTORIAL)])
    assert blocks("text", [TUTORIAL])[-1] in errors
    assert (tmp_path / "trained/model.safetensors").exists()


def test_fragments_parse():
    for code in blocks("python"):
        assert compile(code, "snippet", "exec")
    for code in blocks("json"):
        assert json.loads(code if code.startswith("{") else f"{{{code}}}")


def test_the_readmes_plan_command_runs(model, capsys):
    assert plan.main([str(model), *command(r"ringspan plan \S+", PAGES[ROOT / "README.md"])]) == 0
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


def test_troubleshooting_quotes_real_messages():
    files = [*(ROOT / "plugin").rglob("*.py"), *(ROOT / "patches").rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = PAGES[ROOT / "docs/troubleshooting.md"].partition("## No message")[0]
    cells = re.findall(r"^\| (`.*?`) \|", tables, re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert quotes
    assert [quote for quote in quotes if quote not in strings] == []


def test_every_option_is_documented():
    listed = re.findall(r"^\| `(\w+)` \|", PAGES[ROOT / "docs/options.md"], re.MULTILINE)
    assert listed == [field.name for field in fields(Options)]
