"""A Griffe extension that fits our docstrings to the API reference."""

import re
from itertools import groupby
from typing import Any

import griffe

_RETURNS = re.compile(r"^Returns\n-+\n", re.MULTILINE)


class AsWritten(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return
        # Our Returns sections are sentences, which the parser would take for lists of types.
        obj.docstring.value = _RETURNS.sub("Result\n------\n", obj.docstring.value)
        for section in obj.docstring.parsed:
            if isinstance(section, griffe.DocstringSectionParameters):
                section.value = _regrouped(section.value)


def _regrouped(parameters: list[griffe.DocstringParameter]) -> list[griffe.DocstringParameter]:
    """Rejoin names that share a description. The parser gives them all the first one's default."""
    return [
        griffe.DocstringParameter(", ".join(each.name for each in group), description=description)
        for description, group in groupby(parameters, lambda each: each.description)
    ]
