"""Naming a command's files, and keeping them off its inputs."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from bayesclick.errors import DataError

if TYPE_CHECKING:
    from bayesclick.data.readers.source import Scan

POSTERIOR = ".bayesclick"


def name_of(source: object) -> str:
    """What the files made from a log or a posterior are called: its name without suffixes."""
    from bayesclick.data.readers.paths import suffix_of

    path = Path(os.path.abspath(os.path.expanduser(str(source))))
    if path.is_dir():
        return path.name or "log"
    for part in [path, *path.parents]:
        name = part.name
        if part is path and suffix_of(path):
            name = name[: name.lower().rfind(suffix_of(path))]
        if not path.exists():  # a pattern: its fixed start, or else its folder
            name = re.split(r"[*?\[]", name)[0].rstrip("-_.= ")
        if name:
            return name
    return "log"


def check_outputs(
    outputs: Iterable[str | Path | None], log: "Scan | None" = None, *others: str
) -> None:
    """Refuse, before any long work, a file that cannot be written or that would harm an input."""
    from bayesclick.data.readers.paths import find_files

    logs = [] if log is None else [str(x) for x in (log.path, log.options.get("clicks")) if x]
    inputs = [file for source in logs for file in find_files(source, Counter()).values()]
    inputs += [Path(other).expanduser() for other in others]
    taken = set()
    for output in filter(None, outputs):
        target = Path(output).expanduser().resolve()
        if target.exists() and any(file.exists() and target.samefile(file) for file in inputs):
            raise DataError(f"{output} is an input, and is never overwritten. Give another name.")
        if target in taken:
            raise DataError(f"{output} is named for two different files. Give each its own name.")
        taken.add(target)
        if target.suffix != POSTERIOR and any(_would_join(target, source) for source in logs):
            raise DataError(
                f"{output} would be read as part of the log next time. Write elsewhere with -o."
            )
        if target.is_dir():
            raise DataError(f"Cannot write {output}: it is a folder. Give a file's name.")
        if not target.parent.is_dir():
            raise DataError(f"Cannot write {output}: the folder {target.parent} does not exist.")
        if not os.access(target.parent, os.W_OK):
            raise DataError(f"Cannot write {output}: its folder is read-only. Choose one with -o.")


def _would_join(target: Path, source: str) -> bool:
    source = os.path.expanduser(source)
    if os.path.exists(source):
        return Path(source).resolve() in target.parents
    folders, pattern = os.path.split(source)
    beside = {Path(folder).resolve() for folder in glob.glob(folders or ".", recursive=True)}
    within = {Path(match).resolve() for match in glob.glob(source, recursive=True)}
    matched = target.parent in beside and fnmatch(target.name, pattern)
    return matched or not within.isdisjoint(target.parents)
