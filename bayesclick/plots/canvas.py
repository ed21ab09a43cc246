"""What the pictures share: axes, colours, and labels that stay plain text."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bayesclick.results.posterior import Posterior

Posteriors: TypeAlias = "Posterior | Mapping[Any, Posterior]"

INK, FAINT = "#22303c", "#9aa5ad"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_LONGEST_LABEL = 48
_MOST_INSIDE = 5  # a longer legend would cover the curves


def panels(ax: Any, count: int = 1, size: tuple[float, float] = (6.0, 3.4)) -> list["Axes"]:
    """The user's axes, or new ones side by side, with quiet frames."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(1, count, figsize=size, layout="constrained")[1]
    axes = list(np.ravel(ax))
    if len(axes) != count:
        raise ValueError(f"This picture needs {count} axes, not {len(axes)}.")
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.spines[["left", "bottom"]].set_color(FAINT)
        each.tick_params(color=FAINT)
        each.set_axisbelow(True)
    return axes


def named(posteriors: Posteriors) -> list[tuple[str, "Posterior", str]]:
    """Each posterior between its name and its colour."""
    if not isinstance(posteriors, Mapping):
        posteriors = {type(posteriors.model).__name__: posteriors}
    entries = enumerate(posteriors.items())
    return [(str(name), post, COLOURS[i % len(COLOURS)]) for i, (name, post) in entries]


def plain(texts: Iterable[str]) -> dict[str, Any]:
    """Text properties under which users' ids are not typeset, and get a font that has them."""
    from matplotlib import rcParams

    letters = {letter for text in texts for letter in text if not letter.isascii()}
    fallbacks = sorted({font for letter in letters if (font := _font_with(letter))})
    return {"parse_math": False, "usetex": False, "family": [*rcParams["font.family"], *fallbacks]}


@cache
def _font_with(letter: str) -> str | None:
    from matplotlib import font_manager

    fonts = [x for x in font_manager.fontManager.ttflist if not x.name.startswith("Last Resort")]
    for font in sorted(
        fonts, key=lambda x: (x.name != "DejaVu Sans", "Sans" not in x.name, x.name)
    ):
        if font_manager.get_font(font.fname).get_char_index(ord(letter)):
            return font.name
    return None


def short(label: object) -> str:
    """On one line, and without its middle if it is long: addresses differ at either end."""
    text, half = " ".join(str(label).splitlines()), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def title(ax: "Axes", text: str, pad: float | None = None) -> None:
    ax.set_title(text, loc="left", pad=pad, fontsize="medium", fontweight="bold", **plain([text]))


def legend(ax: "Axes", handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    if len(labels) > _MOST_INSIDE:
        options |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    # matplotlib hides a label that starts with an underscore, so the texts are set afterwards.
    box = ax.legend(handles, ["x"] * len(labels), frameon=False, fontsize="small", **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=short(label), **plain([label]))


def whole_ticks(ax: "Axes") -> None:
    ax.locator_params("x", integer=True, nbins=12, min_n_ticks=1)


def rows_size(labels: Iterable[object]) -> tuple[float, float]:
    """Inches for a row for each label."""
    lengths = [len(short(label)) for label in labels]
    return 5.2 + 0.07 * max(lengths, default=0), 1.2 + 0.25 * max(len(lengths), 2)


def label_rows(ax: "Axes", labels: Iterable[object]) -> np.ndarray:
    """Name the rows from the top down, and return their heights."""
    texts = [short(label) for label in labels]
    heights = np.arange(len(texts))
    ax.set_yticks(heights, texts, **plain(texts))
    ax.set_ylim(len(texts) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)
    ax.tick_params("y", length=0)
    ax.locator_params("x", nbins=5)
    ax.grid(axis="x", color=FAINT, alpha=0.25)
    return heights


def intervals(ax: "Axes", heights: np.ndarray, table: Any, colour: str = COLOURS[0]) -> Any:
    """A dot at each `mean`, on a bar from `lower` to `upper`. Returns the dots."""
    bar: dict[str, Any] = {"color": colour, "alpha": 0.35, "linewidth": 5, "capstyle": "round"}
    ax.hlines(heights, table["lower"], table["upper"], **bar)
    return ax.plot(table["mean"], heights, "o", color=colour, markersize=5)[0]


def note_rows(ax: "Axes", heading: str, notes: Iterable[str]) -> None:
    """A column of small print to the right of the rows."""
    style: dict[str, Any] = {"ha": "left", "fontsize": "small", "color": "#5b6770"}
    style |= {"xytext": (8, 0), "textcoords": "offset points"}
    ax.annotate(heading, (1, 1), xycoords="axes fraction", va="bottom", **style)
    for height, note in enumerate(notes):
        ax.annotate(note, (1, height), xycoords=("axes fraction", "data"), va="center", **style)
