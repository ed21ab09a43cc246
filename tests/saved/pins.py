"""The numbers that are recorded beside each saved posterior."""

from dataclasses import replace

from bayesclick.inference.memory.memory import Memory

ROWS = 12
DISCOUNT = 0.5


def _columns(table):
    return {name: table[name].head(ROWS).tolist() for name in ("mean", "sd", "lower", "upper")}


def answers(post, table):
    """Means and intervals that a posterior computes without random draws."""
    found = {"predict": {"mean": post.predict(table)[:ROWS].tolist()}}
    if getattr(post.model, "kind", None) != "positional":  # its only weights are by rank
        found["weights"] = _columns(post.weights())
    if type(post.model).__name__ not in ("CTR", "CRF"):
        found["relevance"] = _columns(post.relevance().sort_values(["query", "doc"]))
    return found


def updated(post, table):
    """A discount makes the update read the stored sites, even where the pages are kept too."""
    post = replace(
        post, state=replace(post.state, memory=Memory())
    )  # or these pages would be repeats
    return post.update(table, discount=DISCOUNT, progress=False)
