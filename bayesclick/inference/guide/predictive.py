"""Answering a program's scores from a fitted guide: by their means, or by joint draws."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import Rows
from bayesclick.data.pages import Pages
from bayesclick.distributions.page import ByLastClick
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.marginals import Belief
from bayesclick.inference.primitives import Answer, compose, link, probit
from bayesclick.inference.terms import PAIR, USUAL_RANK, USUAL_RANK_CENTRE, Head, Term

Tables = dict[Term, Tensor]

_NODES, NODE_SHARES = np.polynomial.hermite_e.hermegauss(11)
NODE_SHARES /= NODE_SHARES.sum()


class Scene:
    """What the guide believes about the pairs and features of some rows.

    Parameters
    ----------
    logged
        Whether the ranker behind the training log also made these rankings. If so, the rank of a
        pair never seen says something of its relevance. A proposed ranking's never does.

    Attributes
    ----------
    rows
        The rows to make batches from.
    """

    def __init__(self, guide: Guide, rows: Rows, logged: bool) -> None:
        rows = guide.completed(rows, learning=False)
        self.guide, pairs = guide.reaching(rows), guide.pairs_near(rows.keys)
        if guide.parts:
            pairs = pairs.described_by(rows, guide.trait_names, unseen_only=True)
        self.belief = Belief(self.guide, pairs, logged * guide.usual_ranks.reliability)
        self.places = np.searchsorted(self.belief.pairs.keys, rows.keys)
        unseen = self.belief.pairs.counts[0, self.places] == 0
        self.rows, self.reranks = rows, logged and bool(unseen.any())
        if self.reranks:
            offset = np.log(rows.columns["rank"], dtype=np.float32)
            offset -= USUAL_RANK_CENTRE + guide.usual_ranks.mean
            offset *= guide.usual_ranks.reliability
            self.rows = rows.adding(usual_rank=offset * unseen.take(rows.columns["pair"]))

    def _tables(
        self, head: Head, shared: np.ndarray, totals: list[np.ndarray], moments: bool
    ) -> Tables:
        terms = [*head.direct_terms]
        terms += [t for t in head.centre_terms if self.reranks and t.name == USUAL_RANK.name]
        tables = self.guide.weights.tables(head, terms, self.rows, shared)
        for term in () if head.local else head.part_terms:  # a point estimate: one draw serves all
            tables[term] = self.guide.parts[head.table(term)].at(self.rows)[: 1 + moments]
        if head.local:
            tables[PAIR] = totals[self.belief.unknowns.local_heads.index(head)][..., self.places]
        return {term: torch.from_numpy(np.ascontiguousarray(x)) for term, x in tables.items()}

    @cached_property
    def _moments(self) -> dict[str, Tables]:
        shared = np.stack([self.guide.mean, self.guide.conditional_variance])
        local = zip(self.belief.totals, self.belief.tiers, strict=True)
        totals = [np.stack([mean, tier.variance]) for mean, tier in local]
        return {head.name: self._tables(head, shared, totals, True) for head in self.guide.heads}

    def nodes(self, head: Head, pages: Pages) -> Tensor | ByLastClick:
        """The `Answer` that gives [node, page, rank] values, to be averaged with `NODE_SHARES`."""
        nodes = torch.tensor(_NODES * (not head.constant), dtype=pages.dtype)[:, None, None]

        def finish(moments: Tensor) -> Tensor:
            mean, variance = moments.to(pages.dtype)
            return link(head, mean + nodes * variance.sqrt())

        return compose(self._moments[head.name], pages, finish, _weigh_moments)

    @cached_property
    def means(self) -> Answer:
        """The `Answer` that gives each chance its posterior mean.

        A page's probability is linear in each chance, so this averages it over the posterior.
        """
        return _answer(self._moments, _mean, _weigh_moments)

    def draws(self, count: int, rng: np.random.Generator) -> Answer:
        """The `Answer` that gives [count, page, rank] joint draws, the same in every batch."""
        shared, totals = self.belief.draw(count, rng)
        tables = {head.name: self._tables(head, shared, totals, False) for head in self.guide.heads}
        return _answer(tables, link, torch.mul)


def _answer(
    tables: dict[str, Tables],
    finish: Callable[[Head, Tensor], Tensor],
    weigh: Callable[[Tensor, Tensor], Tensor],
) -> Answer:
    """`finish` of the sum of each head's tables. A table alone is finished once, not each use."""
    prepared: dict[tuple[str, torch.dtype], Tables] = {}

    def answer(head: Head, pages: Pages) -> Tensor | ByLastClick:
        key, own = (head.name, pages.dtype), tables[head.name]
        alone = len(own) == 1 and (PAIR in own or head.constant)
        if key not in prepared:
            own = {term: table.to(pages.dtype) for term, table in own.items()}
            prepared[key] = {term: finish(head, x) for term, x in own.items()} if alone else own
        return compose(prepared[key], pages, lambda x: x if alone else finish(head, x), weigh)

    return answer


def _mean(head: Head, moments: Tensor) -> Tensor:
    mean, variance = moments
    return probit(mean * (1 + variance).rsqrt_()) if head.link == "probit" else mean


def _weigh_moments(moments: Tensor, multiplier: Tensor) -> Tensor:
    return moments * torch.stack([multiplier, multiplier * multiplier])


def with_usual_rank(rows: Rows) -> Rows:
    """Rows that carry their own pairs' usual ranks, as a program needs when it runs unanswered."""
    shown, _, log_ranks, *_ = rows.pair_counts()
    usual = (log_ranks / shown - USUAL_RANK_CENTRE).astype(np.float32)
    return replace(rows, by_pair=rows.by_pair | {USUAL_RANK.name: usual})
