"""A linear mixed model: the classical way to learn from many small tasks.

Each output of task t is

    y = [1, x] . (fixed + b_t) + noise,    b_t ~ N(0, diag(random_std^2)),

so a task has its own level and its own slopes. The variances maximise the likelihood of the
training rows with `fixed` integrated out, as in REML. The fixed slopes share a Gaussian prior whose
variance is fitted too, which keeps them finite when inputs are collinear or outnumber the rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from metafun_jax.core import Gaussian, zero_padding
from metafun_jax.core.episode import Episode

# These bound the time and memory of a fit, and of each episode.
_MOST_INPUTS = 256
_MOST_SLOPES = 32
_MOST_CELLS = 2_000_000
_FEWEST_ROWS, _MOST_ROWS = 2_000, 50_000
_TASK_ROWS = 32  # A sample cuts no task shorter than this.
_MOST_STEPS = 40

_TOLERANCE = 1e-4  # A fit ends when a step changes the log-likelihood of a row by less.
_LEAST_NOISE = 1e-6  # A share of the output's variance. It keeps noise-free data within float32.


class MixedModel(NamedTuple):
    """The model of one output. Of its terms, the constant is first and the random ones lead."""

    inputs: Int[np.ndarray, " inputs"]  # The columns of x that it reads.
    centre: Float[np.ndarray, " inputs"]
    fixed: Float[np.ndarray, " terms"]
    random_std: Float[np.ndarray, " random"]
    noise_std: float

    def posterior(
        self,
        x: Float[Array, "context features"],
        y: Float[Array, " context"],
        known: Bool[Array, " context"],
        x_target: Float[Array, "targets features"],
    ) -> tuple[Float[Array, " targets"], Float[Array, " targets"]]:
        """The mean and the std at the targets, given the known points of a new task."""
        (shared, z), (shared_target, z_target) = self._terms(x), self._terms(x_target)
        count = len(self.random_std)
        # A task's effects are a ridge regression of its residuals. QR solves it without squaring
        # the condition number, which float32 could not bear when there is little noise.
        observed = zero_padding(jnp.column_stack([z, y - shared]), known) / self.noise_std
        r = jnp.linalg.qr(jnp.concatenate([observed, jnp.eye(count, count + 1)]), mode="r")
        whitened = z_target @ solve_triangular(r[:count, :count], jnp.eye(count))
        variance = jnp.sum(whitened**2, -1) + self.noise_std**2
        return shared_target + whitened @ r[:count, count], jnp.sqrt(variance)

    def _terms(
        self, x: Float[Array, "points features"]
    ) -> tuple[Float[Array, " points"], Float[Array, "points random"]]:
        """The mean of all tasks, and what one std of each random effect adds to it."""
        terms = jnp.column_stack([jnp.ones(len(x)), x[:, self.inputs] - self.centre[None]])
        return terms @ self.fixed, terms[:, : len(self.random_std)] * self.random_std[None]


class MixedModelRule:
    """Fits a `MixedModel` to each output, and predicts episodes. A gap in an output is NaN.

    Without `density` it gives only a mean, as a density does not compare with the probabilities
    that a model gives to counts.
    """

    def __init__(
        self,
        x: Float[np.ndarray, "rows features"],
        y: Float[np.ndarray, "rows outputs"],
        task: Int[np.ndarray, " rows"],
        density: bool = True,
    ):
        cells_in_a_row = min(x.shape[1], _MOST_INPUTS) * y.shape[1]
        most = int(np.clip(_MOST_CELLS // max(cells_in_a_row, 1), _FEWEST_ROWS, _MOST_ROWS))
        self.density, self.models = density, []
        for output in y.T:
            rows = np.flatnonzero(~np.isnan(output))
            rows = rows[_sample(task[rows], most)]
            self.models.append(fit(x[rows], output[rows], task[rows]))

    def __call__(self, episode: Episode) -> Gaussian:
        x, y = episode.x_context, episode.y_context
        mask = episode.context_mask
        known = (mask[:, None] if mask.ndim == 1 else mask) & ~jnp.isnan(y)
        posteriors = [
            model.posterior(x, y[:, output], known[:, output], episode.x_target)
            for output, model in enumerate(self.models)
        ]
        mean, std = (jnp.stack(parts, -1) for parts in zip(*posteriors, strict=True))
        return Gaussian(mean, std) if self.density else Gaussian(mean)


def fit(
    x: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, " rows"],
    task: Int[np.ndarray, " rows"],
) -> MixedModel:
    """The model of these rows, in their units."""
    if not len(y):  # Outputs are standardised, so this is all that is known of one with no rows.
        return MixedModel(np.zeros(0, int), np.zeros(0), np.zeros(1), np.ones(1), 1.0)
    x, y = x.astype(np.float64), y.astype(np.float64)
    task = np.unique(task, return_inverse=True)[1]
    inputs = np.flatnonzero(np.ptp(x, axis=0) > 0)
    inputs = inputs[np.argsort(-_relevance(x[:, inputs], y, task), kind="stable")][:_MOST_INPUTS]
    x = x[:, inputs]
    centre, x_scale, y_scale = x.mean(0), x.std(0), y.std() if np.ptp(y) else 1.0
    table = np.column_stack([np.ones(len(y)), (x - centre) / x_scale, (y - y.mean()) / y_scale])

    random = 1 + min(len(inputs), _MOST_SLOPES)
    fixed, variances, noise = _maximise_likelihood(table, task, random)
    units = y_scale / np.r_[1, x_scale]
    fixed = fixed * units + np.r_[y.mean(), np.zeros(len(inputs))]
    random_std = np.sqrt(variances) * units[:random]
    return MixedModel(inputs, centre, fixed, random_std, float(np.sqrt(noise) * y_scale))


def _maximise_likelihood(
    table: Float[np.ndarray, "rows columns"], task: Int[np.ndarray, " rows"], random: int
) -> tuple[Float[np.ndarray, " terms"], Float[np.ndarray, " random"], float]:
    """The fixed effects, the variances of the first `random` terms, and that of the noise.

    `table` holds the terms and then the output. Each step is MacKay's: a variance becomes the sum
    of squares of its effects over their effective number.
    """
    rows, terms = len(table), table.shape[1] - 1
    blocks = _blocks(table, task, random)
    # What no random effect can reach has the same weight at every step.
    outside = table.T @ table - sum(_flat(block).T @ _flat(block) for block in blocks)
    variances, noise, slope_prior = np.r_[0.3, np.full(random - 1, 0.1 / random)], 0.3, 1.0
    previous = -np.inf
    for step in range(_MOST_STEPS + 1):
        # A task's precision is the inverse of its rows' covariance, in units of the noise.
        ratios = variances / noise
        precisions = [np.linalg.inv(_covariance(block[..., :random], ratios)) for block in blocks]
        weighted = [precision @ block for precision, block in zip(precisions, blocks, strict=True)]
        gram = outside + sum(_flat(b).T @ _flat(w) for b, w in zip(blocks, weighted, strict=True))

        # Generalised least squares gives the fixed effects. The constant's prior is broad.
        prior = np.r_[100, np.full(terms - 1, slope_prior)]
        uncertainty = np.linalg.inv(gram[:-1, :-1] + np.diag(noise / prior))
        fixed = uncertainty @ gram[:-1, -1]
        to_residual = np.r_[-fixed, 1]

        squares = to_residual @ gram @ to_residual + noise * np.sum(fixed**2 / prior)
        log_det = np.log(prior / noise).sum() - np.linalg.slogdet(uncertainty)[1]
        log_det -= sum(np.linalg.slogdet(precision)[1].sum() for precision in precisions)
        likelihood = -(np.log(noise) + (log_det + squares / noise) / rows) / 2
        if abs(likelihood - previous) < _TOLERANCE or step == _MOST_STEPS:
            break
        previous = likelihood

        effects, counts = np.zeros(random), np.zeros(random)
        errors = to_residual @ outside @ to_residual
        for block, precision, solved in zip(blocks, precisions, weighted, strict=True):
            z, residuals, design = block[..., :random], solved @ to_residual, solved[..., :-1]
            errors += np.sum(residuals**2)
            effects += np.sum((ratios * np.einsum("trj,tr->tj", z, residuals)) ** 2, 0)
            # What the fixed effects have used of a task's rows does not count again.
            left = precision - (_flat(design) @ uncertainty).reshape(design.shape) @ design.mT
            counts += ratios * np.einsum("trj,trj->j", z, left @ z)
        fixed_counts = 1 - noise * uncertainty.diagonal() / prior
        variances = _variance(effects, counts)
        slope_prior = float(_variance(np.sum(fixed[1:] ** 2), fixed_counts[1:].sum()))
        free_rows = rows - counts.sum() - fixed_counts.sum()
        noise = max(float(_variance(errors, free_rows)), _LEAST_NOISE)
    return fixed, variances, noise


def _variance(squares: np.ndarray | float, count: np.ndarray | float) -> np.ndarray:
    """The limits matter where the data say nothing, as a single task does of how tasks differ."""
    return np.clip(squares / np.maximum(count, 1e-12), 1e-12, 100)


def _covariance(
    z: Float[np.ndarray, "tasks rows random"], ratios: Float[np.ndarray, " random"]
) -> Float[np.ndarray, "tasks rows rows"]:
    return (z * ratios) @ z.mT + np.eye(z.shape[1])


def _flat(block: Float[np.ndarray, "tasks rows columns"]) -> Float[np.ndarray, "all columns"]:
    return block.reshape(-1, block.shape[-1])


def _blocks(
    table: Float[np.ndarray, "rows columns"], task: Int[np.ndarray, " rows"], random: int
) -> list[np.ndarray]:
    """Stacks the tasks of each size as (tasks, rows, columns), with at most `random` rows each.

    Rotating a task's rows leaves its likelihood as it is. A longer task is rotated so that its
    random terms are 0 beyond that many rows, and is cut there.
    """
    order = np.argsort(task, kind="stable")
    sizes = np.bincount(task)[task[order]]
    blocks = []
    for size in np.unique(sizes):
        block = table[order[sizes == size]].reshape(-1, size, table.shape[1])
        blocks.append(np.linalg.qr(block[..., :random]).Q.mT @ block if size > random else block)
    return blocks


def _relevance(
    x: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, " rows"],
    task: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, " features"]:
    """How strongly each input moves with the output within tasks, in either direction."""
    size = np.bincount(task)

    def within(values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(task, values) / size)[task]

    y = within(y)
    return np.array([np.sum(np.bincount(task, within(c) * y) ** 2) / c.var() for c in x.T])


def _sample(task: Int[np.ndarray, " rows"], most: int) -> Int[np.ndarray, " chosen"]:
    """At most `most` rows, the same at every call. Long tasks are thinned before any is dropped."""
    if len(task) <= most:
        return np.arange(len(task))
    random = np.random.default_rng(0)
    _, task, size = np.unique(task, return_inverse=True, return_counts=True)
    task = random.permutation(len(size))[task]
    order = np.lexsort((random.random(len(task)), task))
    place = np.arange(len(task)) - np.searchsorted(task[order], task[order])
    # The longest that tasks may stay, if every one is to fit.
    longest = int(np.searchsorted(np.bincount(place).cumsum(), most, side="right"))
    return order[place < max(longest, _TASK_ROWS)][:most]
