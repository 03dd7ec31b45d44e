"""`Options` defines the options. Everything else that lists them agrees with it."""

import pydoc
from dataclasses import fields
from typing import get_type_hints

from ringspan.options import OptionArguments, Options
from tests import reference


def test_the_keyword_arguments_are_the_options():
    assert get_type_hints(OptionArguments) == get_type_hints(Options)
    assert not OptionArguments.__required_keys__


def test_help_explains_every_option():
    text = pydoc.render_doc(Options)
    assert [option.name for option in fields(Options) if f"  {option.name}={option.default}\n" not in text] == []


def test_the_reference_of_options_and_commands_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "docs/options.md is stale. Run `python -m tests.reference`."
