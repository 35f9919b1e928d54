"""Other explanations of a task, for when it is unlike those that a model was trained on.

Each is a process in the task's own units: y = a + b m(x) + s g(x), where m is any learned mean, g
is a process, and a, b and s have broad priors. Their evidence chooses among them.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from metafun_jax.core.committee import Blocks, Committee, each_block
from metafun_jax.core.context import masked_mean
from metafun_jax.core.process import Estimate, Prior, condition

_BREADTH = 2.0  # The prior std of a and of b, in units of s.
_DF = 1.0  # So few degrees of freedom say next to nothing about s.
_SMOOTH_COST = 2.0
_QUIET_COST = 0.4  # For each factor of 10 by which the noise is below 1.
_WILD_COST = 12.0  # The evidence, in nats, that it takes to set a point aside.
_AT_ONCE = 2048  # With more input values, hypotheses are weighed in turn, to save memory.
_MOST_WILD = 2  # In a block, and at most one point in five.

# Each is (learned, smooth, sharpness, noise), as in `Hypothesis`.
_LEARNED = [(1, 0, 0, noise) for noise in (1, 25, 625)]
_PLAIN = [
    *itertools.product([0], [1], (1.2, 2.5, 6), (1e-5, 3e-3, 0.1)),
    *itertools.product([0], [0], (0.5, 3), (1e-3, 1)),
]


class Hypothesis(NamedTuple):
    """One explanation of one output.

    Attributes:
      learned: 1 if g is the learned process, and 0 if it is a plain one of x.
      smooth: 1 if a plain g has a squared exponential kernel, and 0 for a Matern one.
      sharpness: the inverse lengthscale of a plain g.
      noise: a plain g's noise variance, or the factor on that of the learned one.
      centre: the context's median.
      unit: the value of s that the context's spread suggests.
      mean_centre: the context's mean of m(x).
    """

    learned: Float[Array, "*batch"]
    smooth: Float[Array, "*batch"]
    sharpness: Float[Array, "*batch"]
    noise: Float[Array, "*batch"]
    centre: Float[Array, "*batch"]
    unit: Float[Array, "*batch"]
    mean_centre: Float[Array, "*batch"]

    def cost(self) -> Float[Array, "*batch"]:
        """The nats to take off the evidence.

        The centre was read from the data, which flatters the fit. A few points also look smooth
        and free of noise by chance, so a plain process pays for assuming either.
        """
        naming = jnp.log1p((1 + jnp.abs(self.centre)) / (_BREADTH * self.unit))
        boldness = _SMOOTH_COST * self.smooth - _QUIET_COST * jnp.log10(self.noise)
        return naming + (1 - self.learned) * boldness

    def prior(self, own: Prior | None, x: Float[Array, "points inputs"]) -> Prior:
        """The process of (y - centre) / unit at `x`, where the learned one is `own`."""
        own, x, learned = own or _nothing(x), x / np.sqrt(x.shape[-1]), self.learned > 0
        broad = _BREADTH * jnp.stack([jnp.ones_like(own.mean), own.mean - self.mean_centre], -1)
        return Prior(
            jnp.zeros_like(own.mean),
            jnp.concatenate([broad, self.learned * own.features, (1 - self.learned) * x], -1),
            jnp.where(learned, own.position, self.sharpness * x),
            jnp.where(learned, own.amplitude, 1),
            self.noise * jnp.where(learned, own.noise, 1),
            jnp.broadcast_to(self.smooth > 0, own.mean.shape),
        )

    def condition(
        self,
        own: Prior | None,
        x: Float[Array, "points inputs"],
        y: Float[Array, " points"],
        mask: Bool[Array, " points"],
    ) -> Committee:
        y = (y - self.centre) / self.unit
        return Committee.of(self.prior(own, x), y, mask, jnp.asarray(_DF))

    def predict(
        self, committee: Committee, own: Prior | None, x: Float[Array, "points inputs"]
    ) -> Estimate:
        mean, scale, df = committee.predict(self.prior(own, x))
        # A level and a slope use up two degrees of freedom. With 2 or fewer, there is no std.
        scale *= self.unit * jnp.sqrt(df / jnp.maximum(df - 2, 1))
        return Estimate(self.centre + self.unit * mean, scale, jnp.maximum(df - 2, 2.5))


class _Verdict(NamedTuple):
    evidence: Float[Array, "*batch"]
    kept: Bool[Array, "*batch points"]


class Fallback(NamedTuple):
    """The best explanation of one output of a task."""

    hypothesis: Hypothesis
    committee: Committee
    evidence: Float[Array, "*batch"]

    @classmethod
    def of(
        cls,
        own: Prior | None,
        x: Float[Array, "points inputs"],
        y: Float[Array, " points"],
        mask: Bool[Array, " points"],
    ) -> "Fallback":
        """`own` is the learned process at `x`, if there is one."""
        settings = jnp.array(_PLAIN if own is None else _LEARNED + _PLAIN, y.dtype)
        centre = _median(y, mask)
        spread = _median(jnp.abs(y - centre), mask)
        spread = jnp.where(spread > 0, spread, 1)
        mean_centre = masked_mean((own or _nothing(x)).mean, mask)

        def weigh(setting: Array) -> tuple[Hypothesis, _Verdict]:
            learned, smooth, sharpness, noise = setting
            hypothesis = Hypothesis(learned, smooth, sharpness, noise, centre, spread, mean_centre)
            prior = hypothesis.prior(own, x)
            unit = spread / _typical_spread(prior, mask)
            evidence, kept = _judge(prior, (y - centre) / unit, mask, unit)
            hypothesis = hypothesis._replace(unit=unit)
            return hypothesis, _Verdict(evidence - hypothesis.cost(), kept)

        small = not jax.export.is_symbolic_dim(x.size) and x.size <= _AT_ONCE
        hypotheses, verdicts = jax.vmap(weigh)(settings) if small else jax.lax.map(weigh, settings)
        best = jnp.nan_to_num(verdicts.evidence, nan=-jnp.inf).argmax()
        hypothesis, verdict = jax.tree.map(lambda each: each[best], (hypotheses, verdicts))
        return cls(hypothesis, hypothesis.condition(own, x, y, verdict.kept), verdict.evidence)


def _judge(
    prior: Prior, y: Float[Array, " points"], mask: Bool[Array, " points"], unit: Float[Array, ""]
) -> _Verdict:
    """Sets wild points aside, and gives a block's mean evidence. `y` was divided by `unit`."""

    def judge_block(prior: Prior, y: Array, mask: Array) -> _Verdict:
        posterior, paid = condition(prior, y, mask, jnp.asarray(_DF)), jnp.zeros(())
        options = [_Verdict(posterior.evidence, mask)]
        for _ in range(_MOST_WILD):
            residual, scale = posterior.left_out()
            worst = jnp.where(posterior.mask, jnp.abs(residual) / scale, -1).argmax()
            # A wild value is as likely to be of any order of magnitude.
            paid += _WILD_COST + jnp.log(jnp.hypot(residual[worst], scale[worst]))
            posterior = posterior.without(worst)
            options.append(_Verdict(posterior.evidence - paid, posterior.mask))
        verdicts = jax.tree.map(lambda *each: jnp.stack(each), *options)
        few = 5 * jnp.arange(_MOST_WILD + 1) <= mask.sum()
        best = jnp.where(few, verdicts.evidence, -jnp.inf).argmax()
        return jax.tree.map(lambda each: each[best], verdicts)

    blocks = Blocks.of(prior.position, mask)
    evidence, kept = each_block(judge_block, *blocks.split((prior, y)), blocks.mask)
    evidence -= blocks.mask.sum(-1) * jnp.log(unit)
    return _Verdict(blocks.mean(evidence), blocks.join(kept) & mask)


def _nothing(x: Float[Array, "points inputs"]) -> Prior:
    zero = jnp.zeros_like(x[:, 0])
    return Prior(zero, x[:, :0], x, zero, zero)


def _median(values: Float[Array, " points"], mask: Bool[Array, " points"]) -> Float[Array, ""]:
    middle = jnp.sort(jnp.where(mask, values, jnp.inf))[mask.sum() // 2]
    return jnp.where(mask.any(), middle, 0)


def _typical_spread(prior: Prior, mask: Bool[Array, " points"]) -> Float[Array, ""]:
    """Roughly the std of a draw over these points."""

    def variance(values: Array) -> Array:
        return masked_mean((values - masked_mean(values, mask)[None]) ** 2, mask).sum()

    extent = variance(prior.position)
    local = masked_mean(prior.noise + prior.amplitude**2 * extent / (1 + extent), mask)
    return jnp.where(mask.sum() > 1, jnp.sqrt(variance(prior.features) + local), 1)
