"""A Griffe extension for the API reference."""

import re
from typing import Any

import griffe

_RETURNS = re.compile(r"^Returns\n-+\n", re.MULTILINE)


class ReturnsAsProse(griffe.Extension):
    """Our Returns sections are sentences, which the numpy parser would take for lists of types."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.docstring:
            func.docstring.value = _RETURNS.sub("Result\n------\n", func.docstring.value)
