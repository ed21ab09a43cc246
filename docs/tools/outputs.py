"""Run the manual's examples, and write what each prints in a `text` block under it.

    python docs/tools/outputs.py [PAGE ...]

A picture that an example saves is copied beside its page, if the page shows one of that name.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import matplotlib
import pandas as pd

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = re.compile(
    r"^(```python\n(.*?)^```\n)(?:\n```text\n.*?^```\n)?", re.DOTALL | re.MULTILINE
)


def refresh(page: Path) -> None:
    names = {"__name__": "__main__"}

    def with_output(example: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example[2], page.name, "exec"), names)
        lines = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        return example[1] + (f"\n```text\n{lines}```\n" if lines else "")

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        text = EXAMPLE.sub(with_output, page.read_text())
        for picture in Path().glob("*.png"):
            if f"]({picture.name})" in text:
                shutil.copy(picture, page.parent)
    page.write_text(text)


if __name__ == "__main__":
    matplotlib.use("Agg")
    pd.set_option(
        "display.width", 120, "display.max_columns", 20, "display.float_format", "{:.3f}".format
    )
    every = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("models/*.md")]
    for page in [Path(name).resolve() for name in sys.argv[1:]] or every:
        refresh(page)
