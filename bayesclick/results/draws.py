"""Joint draws from a posterior, in amounts that fit in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from bayesclick.data.rows import LENGTHS, Rows, docs_of
from bayesclick.errors import DataError
from bayesclick.inference.belief import Belief
from bayesclick.inference.fit import Fit
from bayesclick.inference.guide import Guide
from bayesclick.results.pair_tables import at_top

NUMBERS_AT_ONCE = 8_000_000


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise DataError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def chains_of(guide: Guide) -> int:
    """How many chains NUTS ran; 0 for a variational fit."""
    return getattr(guide, "chains", 0)


def available(guide: Guide, draws: int) -> int:
    """`draws`, or as many as NUTS made if that is fewer."""
    draws = whole_number("draws", draws, 2)
    return min(draws, getattr(guide, "draws", draws)) if chains_of(guide) else draws


def groups(belief: Belief, draws: int, seed: int) -> Iterator[tuple[slice, int, list[int]]]:
    """Runs of draws that are small enough to make at once: their places, count and seed."""
    size = max(NUMBERS_AT_ONCE // (len(belief.pairs) + len(belief.guide.weights)), 1)
    size = draws if chains_of(belief.guide) else size
    for start in range(0, draws, size):
        count = min(size, draws - start)
        yield slice(start, start + count), count, [whole_number("seed", seed, 0), start]


def pair_scores(fit: Fit, of: str) -> tuple[str, ...]:
    """The local heads behind `of`, which is "relevance" or the name of one."""
    local = [head.name for head in fit.guide.heads if head.local]
    names = fit.model.relevance_from if of == "relevance" else fit.model.groups.get(of, (of,))
    if not local:
        raise DataError(f"{fit.model!r} has no relevance for each query and document.")
    found = tuple(name for name in names if name in local)
    if not found or (of != "relevance" and len(names) > 1):
        raise DataError(f"There is no {of!r} for each pair. Use one of {['relevance', *local]}.")
    return found


def belief_about(fit: Fit, keys: np.ndarray) -> Belief:
    """Over the queries of these sorted pair keys. A pair never shown has unknown features."""
    pairs = fit.guide.pairs_near(keys)
    unseen, traits = pairs.counts[0] == 0, {}
    for name, values in pairs.traits.items():
        known = fit.encoder.vocabularies.get(name)
        unknown = np.nan if known is None else len(known) + unseen.cumsum() - 1
        unknown = docs_of(pairs.keys) if name == "doc" else unknown
        traits[name] = np.where(unseen, unknown, values).astype(values.dtype)
    one = np.ones(len(pairs), np.int32)
    rows = Rows.from_lasting(traits | {"pair": pairs.keys, "rank": one, LENGTHS: one})
    return Belief(fit.guide.reaching(rows), replace(pairs, traits=traits))


def pair_chances(
    belief: Belief, shared: np.ndarray, totals: list[np.ndarray], places: np.ndarray
) -> Mapping[str, np.ndarray]:
    """[draw, place] for each local head: its chance at rank 1, as `Posterior.estimates` has it."""
    chances = {}
    for head, total in zip(belief.unknowns.local_heads, totals, strict=True):
        design, user, flatten = at_top(belief, head)
        scores = total[:, places] + (design[places] @ shared.T).T + (shared @ user)[:, None]
        chances[head.name] = ndtr(scores * flatten) if head.link == "probit" else scores
    return chances


def pair_values(fit: Fit, names: tuple[str, ...], chances: Mapping[str, np.ndarray]) -> np.ndarray:
    """Relevance, or the one chance that `names` holds."""
    return fit.model.relevance({name: chances[name] for name in names})
