"""Tests a regressor on its own context, by holding out some of the points."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from metafun_jax.core.context import Context, masked_mean
from metafun_jax.core.distributions import Distribution
from metafun_jax.core.process import Estimate
from metafun_jax.core.unfamiliar import Hypothesis

_FOLDS = 3
_MANY = 64  # With more points than this, one fold is test enough.
_TAILS = 8  # Errors are scored with these degrees of freedom, so that no single one decides.
_SURPRISING = 3.0  # In log(1 + error^2), so an error of over 4 stds.
_ALLOWANCE = 0.1  # In nats a point. The rival was chosen on the same points, which flatters it.


class Trial(NamedTuple):
    """A model's errors on its context. The first fold holds out no point."""

    held: Bool[Array, "folds points"]
    errors: Float[Array, "folds points outputs"]
    std: Float[Array, "folds points outputs"]

    def held_out(self) -> tuple[Float[Array, "outputs points"], Bool[Array, "outputs points"]]:
        """The errors in units of the std, and which points have one."""
        errors = jnp.sum(self.errors / self.std, 0, where=self.held[..., None]).T
        return errors, jnp.broadcast_to(self.held.any(0), errors.shape)

    def evidence_for(self, rival: Hypothesis, context: Context) -> Float[Array, " outputs"]:
        """In nats: how much better each output's `rival` predicts the points that were held out.

        Errors far beyond the model's own std count against it too, however badly the rival does.
        """
        x, y, mask, _ = context

        def predict(rival: Hypothesis, y: Array, held: Array) -> Estimate:
            return rival.predict(rival.condition(None, x, y, mask & ~held), None, x)

        each_output = jax.vmap(predict, (0, 1, None), 1)
        mean, scale, _ = jax.vmap(each_output, (None, None, 0))(rival, y, self.held[1:])
        gains = _score(y[None] - mean, scale) - _score(self.errors[1:], self.std[1:])
        gain = masked_mean(gains.reshape(-1, y.shape[-1]), self.held[1:].ravel()) - _ALLOWANCE
        surprise = jnp.log1p((self.errors / self.std) ** 2)
        seen = jnp.maximum(masked_mean(surprise[0], mask) - 1, 0)
        unseen = jnp.maximum(surprise[1:] - _SURPRISING, 0).reshape(-1, y.shape[-1])
        misfit = seen + 2 * masked_mean(unseen, self.held[1:].ravel())
        return (gain + misfit) * jnp.minimum(mask.sum(), _MANY) - rival.cost()


def cross_validate(
    adapt: Callable[[Context], PyTree],
    predict: Callable[[PyTree, Array], Distribution],
    context: Context,
) -> tuple[PyTree, Trial]:
    """Returns `adapt(context)`, which shares one batch with the folds, and the trial."""
    x, y, mask, _ = context
    folds = _FOLDS if jax.export.is_symbolic_dim(mask.shape[0]) or len(mask) <= _MANY else 1
    # Neighbours fall in different folds, whatever the order of the rows.
    rank = jnp.argsort(jnp.lexsort((x.sum(-1), ~mask)))
    held = mask[None] & (rank[None] % _FOLDS == jnp.arange(-1, folds)[:, None])
    learned = jax.vmap(lambda held: adapt(context._replace(mask=mask & ~held).cleaned()))(held)
    mean, std = jax.vmap(predict, (0, None))(learned, x)
    return jax.tree.map(lambda each: each[0], learned), Trial(held, y[None] - mean, std)


def _score(error: Array, scale: Array) -> Array:
    """The log-density of Student's t, less a constant."""
    return -jnp.log(scale) - (_TAILS + 1) / 2 * jnp.log1p((error / scale) ** 2 / _TAILS)
