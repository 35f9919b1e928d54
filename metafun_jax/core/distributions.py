"""What models predict: distributions over outputs, and over classes."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from metafun_jax.core.checks import check_targets, nan_unless, valid_labels
from metafun_jax.core.context import one_hot
from metafun_jax.errors import MetaFunError

# Finite, so that a masked class has probability 0 and still makes no NaN when multiplied by 0.
MASKED_LOGIT = -1e30

Outputs = Float[Array, "*points outputs"]


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True, eq=False)
class Distribution(abc.ABC):
    """Independent distributions, one for each output at each point. It unpacks as `mean, std`.

    A subclass is a likelihood, to pass as `likelihood=`. It writes `log_density` and `quantile`,
    and becomes a dataclass and a pytree. Any fields that it adds have the shape of `mean`.

    Attributes:
      num_raw: how many numbers the decoder gives for each output.
      may_standardize: whether outputs may be shifted and scaled, which counts may not.
    """

    mean: Outputs
    std: Any = None  # Like `mean`, or None for a model with no uncertainty.

    num_raw: ClassVar[int] = 2
    may_standardize: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False))

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points raw"], min_std: float) -> Self:
        """From `num_raw` blocks of columns, of which the first is the location.

        By default they are the mean and s, with std = min_std + (1 - min_std) softplus(s).
        """
        mean, spread = jnp.split(raw, 2, axis=-1)
        return cls(mean, min_std + (1 - min_std) * jax.nn.softplus(spread))

    @classmethod
    def standard_raw(cls, df: Outputs) -> Float[Array, "*points raw"]:
        """The `raw` that comes nearest to a standard Student's t with `df` degrees of freedom."""
        blocks = [0, math.log(math.e - 1), *[0] * cls.num_raw][: cls.num_raw]
        return jnp.concatenate([jnp.full_like(df, value) for value in blocks], -1)

    @staticmethod
    def link(y: Outputs) -> Outputs:
        """Observed outputs on the scale of the raw location, which is how a model reads them."""
        return y

    @staticmethod
    def supports(y: Any) -> Any:
        """Which values of a NumPy or JAX array can be observed."""
        return y == y

    @abc.abstractmethod
    def log_density(self, y: Outputs) -> Outputs:
        """The log of each output's density, or of its probability if it is discrete."""

    @abc.abstractmethod
    def quantile(self, q: ArrayLike) -> Outputs:
        """The least value of each output whose cumulative probability reaches `q`."""

    def sample(self, key: PRNGKeyArray) -> Outputs:
        """One draw of each output."""
        return self.quantile(jax.random.uniform(key, self.mean.shape, minval=1e-7))

    def rescaled(self, shift: Any, scale: Any) -> Self:
        """The distribution of shift + scale y. A subclass with more fields writes its own."""
        if self.__match_args__ != ("mean", "std"):
            raise MetaFunError(
                f"{type(self).__name__} has fields besides mean and std, so it must write "
                "rescaled(shift, scale) or set may_standardize = False"
            )
        return type(self)(shift + scale * self.mean, None if self.std is None else scale * self.std)

    def log_prob(self, y: Outputs, mask: Array | None = None) -> Float[Array, "*points"]:
        """The log-likelihood of each point. Outputs where `mask` is false are left out."""
        if self.std is None:
            raise MetaFunError("a prediction with no std has no likelihood")
        return self.log_density(self._observed(y, mask)).sum(-1, where=mask)

    def loss(self, y: Outputs, mask: Array | None = None) -> Float[Array, "*points"]:
        """Negative log-likelihood, or squared error if there is no std; a mean over outputs."""
        y = self._observed(y, mask)
        losses = (y - self.mean) ** 2 if self.std is None else -self.log_density(y)
        count = losses.shape[-1] if mask is None else jnp.maximum(mask.sum(-1), 1)
        return losses.sum(-1, where=mask) / count

    def __iter__(self) -> Iterator[Any]:
        return iter((self.mean, self.std))

    def _observed(self, y: Outputs, mask: Array | None) -> Outputs:
        check_targets(y, self.mean.shape, ("points", "outputs"))
        return jnp.asarray(y) if mask is None else jnp.where(mask, y, self.mean)


class Categorical(NamedTuple):
    """A distribution over a task's classes, with `logits`, `probs` and the likeliest `labels`."""

    logits: Float[Array, "*points ways"]

    @classmethod
    def masked(
        cls, logits: Float[Array, "points ways"], class_mask: Bool[Array, " ways"]
    ) -> "Categorical":
        return cls(jnp.where(class_mask[None], logits, MASKED_LOGIT))

    @property
    def probs(self) -> Float[Array, "*points ways"]:
        return jax.nn.softmax(self.logits)

    @property
    def labels(self) -> Int[Array, "*points"]:
        return jnp.argmax(self.logits, -1)

    def log_prob(self, y: Int[Array, "*points"]) -> Float[Array, "*points"]:
        return -self.loss(y)

    def loss(self, y: Int[Array, "*points"], smoothing: float = 0.0) -> Float[Array, "*points"]:
        """Cross-entropy, with `smoothing` of the label spread evenly over the real classes."""
        check_targets(y, self.logits.shape[:-1], ("points",))
        valid = valid_labels(y, self.logits.shape[-1], "y")
        real = self.logits > MASKED_LOGIT
        wanted = (1 - smoothing) * one_hot(y, self.logits.shape[-1])
        wanted += smoothing * real / jnp.maximum(real.sum(-1, keepdims=True), 1)
        loss = -jnp.sum(wanted * jax.nn.log_softmax(self.logits), -1)
        return nan_unless(jnp.broadcast_to(valid, loss.shape), loss)


Prediction = Distribution | Categorical
