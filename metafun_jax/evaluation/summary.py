"""From the scores of episodes to figures with 95% intervals, in the user's units."""

import math

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from metafun_jax.data.dataset import Spec
from metafun_jax.evaluation.scoring import Scores


def estimate(
    values: Float[np.ndarray, " episodes"], groups: np.ndarray | None = None
) -> tuple[float, float | None]:
    """The mean, and the half-width of its 95% interval if there are two or more `groups`.

    Values of one group are not independent, so the error is that of the groups' totals.
    """
    mean = float(values.mean())
    totals = values - mean
    if groups is not None:
        totals = np.bincount(np.unique(groups, return_inverse=True)[1], totals)
    if (count := len(totals)) < 2:
        return mean, None
    error = math.hypot(*totals) * math.sqrt(count / (count - 1)) / len(values)
    return mean, float(stdtrit(count - 1, 0.975)) * error


def in_user_units(scores: Scores, spec: Spec) -> Scores:
    """Each episode's accuracy and any log_loss, or its mse and any log_likelihood and coverage_90.

    Where classes come at their natural frequencies, accuracy says little, and brier is added.
    """
    left_out = ("task",) if spec.shared_classes is not None else ("task", "brier")
    metrics = {name: values for name, values in scores.items() if name not in left_out}
    scale = np.ones(spec.y_dim) if spec.y_scaling is None else spec.y_scaling.scale
    # The error is a mean over the known cells, and a row's log-likelihood is that of its own.
    known = metrics.pop("known", np.ones(spec.y_dim))
    if "squared_error" in metrics:
        mse = (metrics.pop("squared_error") * scale**2).sum(-1) / known.sum(-1)
        metrics = {"mse": mse} | metrics
    if "log_likelihood" in metrics:
        metrics["log_likelihood"] = metrics["log_likelihood"] - (known * np.log(scale)).sum(-1)
    return metrics


def summarise(scores: Scores, spec: Spec) -> dict[str, float | None]:
    """Every metric, each with a `<name>_ci95`."""
    figures: dict[str, float | None] = {}
    for name, values in in_user_units(scores, spec).items():
        mean, interval = estimate(values, scores.get("task"))
        figures |= {name: mean, f"{name}_ci95": interval}
        if name == "mse":
            rmse = math.sqrt(mean)
            figures |= {"rmse": rmse, "rmse_ci95": interval and interval / (2 * rmse)}
    return figures


def main_metric(*metrics: Scores) -> str:
    """The metric by which models are ranked, among those that all of them have."""
    names = ("brier", "accuracy", "log_likelihood", "mse")
    return next(name for name in names if all(name in each for each in metrics))


def merit(name: str, values: np.ndarray) -> np.ndarray:
    """A metric with the sign that makes higher better."""
    return -values if name in ("mse", "brier", "log_loss") else values


def paired_difference(first: Scores, second: Scores, spec: Spec) -> dict[str, float | str | None]:
    """`first` less `second` on the same episodes, in their main metric."""
    ours, theirs = in_user_units(first, spec), in_user_units(second, spec)
    name = main_metric(ours, theirs)
    mean, interval = estimate(ours[name] - theirs[name], first.get("task"))
    return {"difference_in": name, "difference": mean, "difference_ci95": interval}
