"""Means and 95% intervals over the seeds of a study."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from metafun_jax.errors import MetaFunError
from metafun_jax.evaluation.scoring import Scores
from metafun_jax.evaluation.summary import estimate, main_metric, merit

BySeed = Mapping[int, Float[np.ndarray, " episodes"]]


class Estimate(NamedTuple):
    """NaN stands for a figure that cannot be had."""

    mean: float = math.nan
    ci95: float = math.nan
    over: str = ""  # What the interval resamples: seeds, tasks or episodes.


def over_seeds(values: BySeed, tasks: np.ndarray | None) -> Estimate:
    """One seed says nothing of the spread between seeds, so its interval is that of its scores."""
    seeds = np.array(list(values.values()))
    if not len(seeds) or not np.isfinite(seeds).all():
        return Estimate()
    if len(seeds) > 1:
        (mean, interval), over = estimate(seeds.mean(1)), "seeds"
    else:
        (mean, interval), over = estimate(seeds[0], tasks), "episodes" if tasks is None else "tasks"
    return Estimate(mean, math.nan if interval is None else interval, over)


def paired(first: BySeed, second: BySeed, tasks: np.ndarray | None) -> Estimate:
    """`first` less `second`, on the same episodes and the seeds that both have."""
    with np.errstate(invalid="ignore"):
        return over_seeds({s: first[s] - second[s] for s in first if s in second}, tasks)


def smallest_as_good(
    candidates: Mapping[int, BySeed], metric: str, tasks: np.ndarray | None
) -> tuple[int, int] | None:
    """The smallest key whose paired interval from the best reaches zero, and the best key."""
    merits = {
        key: {seed: merit(metric, values) for seed, values in each.items()}
        for key, each in sorted(candidates.items())
    }
    means = {key: over_seeds(each, tasks).mean for key, each in merits.items()}
    finite = [key for key in means if math.isfinite(means[key])]
    if not finite:
        return None
    best = max(finite, key=means.__getitem__)
    gaps = {key: paired(merits[best], merits[key], tasks) for key in finite}
    return next(key for key in finite if key == best or gaps[key].mean <= gaps[key].ci95), best


def common_metric(wanted: str | None, scores: Sequence[Scores]) -> str:
    if not scores:
        raise MetaFunError("every run diverged; lower --learning_rate, in another --workdir")
    if wanted and not all(wanted in each for each in scores):
        raise MetaFunError(f"not every model has --rank_by={wanted}; try {main_metric(*scores)}")
    return wanted or main_metric(*scores)
