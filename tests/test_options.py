"""The options as an editor and `help()` show them."""

import pydoc
from dataclasses import fields
from typing import get_type_hints

from ringspan.options import OptionArguments, Options


def test_the_keyword_arguments_are_the_options():
    assert get_type_hints(OptionArguments) == get_type_hints(Options)
    assert not OptionArguments.__required_keys__


def test_help_explains_every_option():
    text = pydoc.render_doc(OptionArguments)
    assert [field.name for field in fields(Options) if f"  {field.name}: " not in text] == []
