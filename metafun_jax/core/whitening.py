"""A closed-form metric for features, from the classes of the training split.

It shrinks the directions in which examples of one class differ, and stretches those in which
classes differ. How far to trust the training classes is chosen by cross-validation over them.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

_CAUTIONS = (1e6, 16, 8, 4, 2, 1, 0.5)  # From no change at all to nearly full whitening.
_FOLDS = 4
_MOST_CLASSES, _MOST_ROWS = 1000, 30_000
_TRIAL_WAYS, _TRIAL_ROWS, _TRIALS = 20, 40, 20

Classes = list[Float[np.ndarray, "_ width"]]
Matrix = Float[np.ndarray, "width width"]


def sample_classes(x: Float[np.ndarray, "rows width"], labels: Int[np.ndarray, " rows"]) -> Classes:
    """The rows of each class, in a fixed random order, and no more than the estimates need."""
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(x))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    chosen = random.permutation(len(members))[:_MOST_CLASSES]
    return [x[members[index][: _MOST_ROWS // len(chosen)]] for index in chosen]


def fit_metric(
    classes: Classes, finish: Callable[[np.ndarray], np.ndarray]
) -> tuple[Float[np.ndarray, " width"], Matrix]:
    """A mean and a matrix, such that (x - mean) @ matrix has mean squared length 1.

    `finish` is what the model does next, before it compares points by their dot product.
    """
    scores = np.zeros(len(_CAUTIONS))
    folds = min(_FOLDS, len(classes) // 2) if len(classes) >= 4 else 0
    for fold in range(folds):
        held_out = range(fold, len(classes), folds)
        mean, matrix_at = _metrics([c for i, c in enumerate(classes) if i not in held_out])
        trial = [classes[i][:_TRIAL_ROWS] - mean for i in held_out[:_TRIAL_WAYS]]
        for index, caution in enumerate(_CAUTIONS):
            matrix = matrix_at(caution)
            scores[index] += _few_shot_accuracy([finish(rows @ matrix) for rows in trial])
    mean, matrix_at = _metrics(classes)
    # Each fold saw only part of the classes; with all of them, less caution is needed.
    return mean, matrix_at(_CAUTIONS[scores.argmax()] * (1 - 1 / folds if folds else 1))


def _metrics(classes: Classes) -> tuple[np.ndarray, Callable[[float], Matrix]]:
    """The mean, and the matrix as a function of the caution."""
    sizes = np.array([len(rows) for rows in classes])
    centres = np.stack([rows.mean(0) for rows in classes]).astype(np.float64)
    mean = sizes @ centres / sizes.sum()
    within = np.concatenate([rows - rows.mean(0) for rows in classes])
    variances, axes = np.linalg.eigh((within.T @ within).astype(np.float64))
    variances, centres, width = np.maximum(variances, 0), (centres - mean) @ axes, len(axes)

    def matrix_at(caution: float) -> Matrix:
        whiten = (_relative(variances, width) + 1.5 * caution) ** -0.5
        _, spreads, directions = np.linalg.svd(centres * whiten, full_matrices=False)

        def gain(variance: np.ndarray) -> np.ndarray:
            return np.sqrt((variance + 0.7 * caution) / (variance + 0.7 * caution + 3))

        least = gain(np.zeros(()))
        extra = gain(_relative(spreads**2, width)) - least
        matrix = whiten[:, None] * (least * np.eye(width) + directions.T * extra @ directions)
        energy = variances @ (matrix**2).sum(1) + sizes @ ((centres @ matrix) ** 2).sum(1)
        return (axes @ matrix / (np.sqrt(energy / sizes.sum()) or 1)).astype(np.float32)

    return mean.astype(np.float32), matrix_at


def _relative(variances: np.ndarray, width: int) -> np.ndarray:
    return variances * width / (variances.sum() or 1)


def _few_shot_accuracy(classes: Classes) -> float:
    """Of the rule that picks the most similar class mean, at 1 and 5 shots."""
    random = np.random.RandomState(0)
    points = np.concatenate(classes)
    sizes = np.array([len(rows) for rows in classes])
    labels, starts = np.repeat(np.arange(len(classes)), sizes), np.cumsum(sizes) - sizes
    hits = 0.0
    for shots in (1, 5) * _TRIALS:
        context = starts[:, None] + random.randint(sizes[:, None], size=(len(sizes), shots))
        right = (points @ points[context].mean(1).T).argmax(-1) == labels
        hits += np.delete(right, context.ravel()).sum()
    return hits / (2 * _TRIALS * len(points))
