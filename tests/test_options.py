"""`Options` defines the options. Everything else that lists them agrees with it."""

import pydoc
import re
from dataclasses import fields
from typing import get_type_hints

from ringspan.options import OptionArguments, Options
from tests.support.files import ROOT


def test_the_keyword_arguments_are_the_options():
    assert get_type_hints(OptionArguments) == get_type_hints(Options)
    assert not OptionArguments.__required_keys__


def test_help_explains_every_option():
    text = pydoc.render_doc(Options)
    assert [option.name for option in fields(Options) if f"  {option.name}={option.default}\n" not in text] == []


def test_the_manual_has_each_options_default_and_help_text():
    table = re.findall(r"^\| `(\w+)` \| `(.*?)` \| (.*?) \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    assert table == [
        (each.name, repr(each.default).replace("'", '"'), each.metadata["help"]) for each in fields(Options)
    ]
