"""The result of `expected_clicks` as one sentence."""

from collections.abc import Mapping


def in_words(rows: Mapping[str, Mapping[str, float]], level: float) -> str:
    """`rows` is the table by row and then by column."""
    gain, logged = rows["difference"], rows["logged"]["mean"]
    lower, mean, upper = (round(gain[name], 6) + 0.0 for name in ("lower", "mean", "upper"))
    interval = f"{level:.0%} interval {lower:+.3f} to {upper:+.3f}"
    if lower == upper == 0:
        return "The new ranker would get the same clicks as the logged one."
    if lower <= 0 <= upper:
        return (
            "The log cannot tell whether the new ranker is better: it would change the clicks a "
            f"page by {mean:+.3f} ({interval})."
        )
    judgement, verb = ("better", "win") if lower > 0 else ("worse", "lose")
    return (
        f"The new ranker is {judgement}: it would {verb} {abs(mean):.3f} clicks a page, or "
        f"{abs(mean) / logged:.1%} ({interval})."
    )
