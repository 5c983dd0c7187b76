"""Fits a measured cost to the terms of `mithril_ckpt.fleet.protocol`, so that it can be carried further."""

from itertools import combinations

import numpy as np

from mithril_ckpt.fleet.protocol import predict, terms

LEAST_SIZES = 4  # Three to choose a term with, and one to hold out.
# A few noisy points fit almost any term by chance, so a later choice must predict them this much better.
_BETTER, _NOISE = 1.25, 0.03
# Equal work takes CPU times this far apart. A cost that a constant predicts so well is taken to be one.
_FLAT = 0.15
# In doubt a cost is taken to follow the ranks: of the linear terms, that gives a large job the most.
TERMS = (
    "ranks",
    "replica_ranks",
    "replicas",
    "ranks*log(ranks)",
    "ranks*replicas",
    "replicas^2",
    "ranks^2",
)


def fit(points, allowed=TERMS):
    """Coefficients by term, none negative, for `points` of (ranks, replicas, cost).

    It is a constant with up to two terms: the fewest that predict each point from the others.
    """
    if not any(cost for *_, cost in points):
        return {}
    choices = [
        constant + chosen
        for count in range(2 if len(points) < 6 else 3)
        for chosen in combinations(allowed, count)
        for constant in (("1",), ())
        if constant + chosen
    ]
    fits = [(found, _error(points, choice)) for choice in choices if (found := _solve(points, choice))]
    enough = min(error for _, error in fits) * _BETTER + _NOISE
    return next(found for found, error in fits if error <= max(enough, _FLAT * (list(found) == ["1"])))


def held_out(points, allowed=TERMS):
    """The largest point's cost, and what a fit to the smaller ones predicts for it."""
    ranks, replicas, cost = max(points)
    others = [point for point in points if point[:2] != (ranks, replicas)]
    return cost, predict(fit(others, allowed), ranks, replicas)


def _scale(points, cost):
    return max(cost, max(cost for *_, cost in points) / 4) or 1


def _solve(points, choice):
    """Least squares of the relative errors. None if the points leave a coefficient open, or negative."""
    scales = np.array([_scale(points, cost) for *_, cost in points])
    rows = np.array([[terms(ranks, replicas)[term] for term in choice] for ranks, replicas, _ in points])
    units = rows.max(axis=0)
    found, _, rank, _ = np.linalg.lstsq(rows / units / scales[:, None], np.array(points)[:, 2] / scales)
    if rank < len(choice) or found.min() < 0:
        return None
    return {term: float(f"{value:.3g}") for term, value in zip(choice, found / units, strict=True)}


def _error(points, choice):
    """The root mean square of the relative errors, when each point is predicted from the others."""
    errors = []
    for index, (ranks, replicas, cost) in enumerate(points):
        others = points[:index] + points[index + 1 :]
        found = _solve(others, choice) or _solve(others, choice[1:] or choice) or {}
        errors.append((predict(found, ranks, replicas) - cost) / _scale(points, cost))
    return float(np.sqrt(np.mean(np.square(errors))))
