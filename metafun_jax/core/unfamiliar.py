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
_WILD_COST = 12.0  # The evidence, in nats, that it takes to set a point aside.
_MOST_WILD = 2  # In a block.

# The rows are (learned, sharpness, noise), as in `Hypothesis`.
_LEARNED = [(1, 0, noise) for noise in (1, 25, 625)]
_GENERIC = list(itertools.product([0], (0.5, 1.5, 5), (1e-4, 1e-2, 1)))


class Hypothesis(NamedTuple):
    """One explanation of one output.

    Attributes:
      learned: 1 if g is the learned process, and 0 if it is a plain one of x.
      sharpness: the inverse lengthscale of a plain g.
      noise: a plain g's noise variance, or the factor on that of the learned one.
      centre: the context's median.
      unit: the value of s that the context's spread suggests.
      mean_centre: the context's mean of m(x).
    """

    learned: Float[Array, "*batch"]
    sharpness: Float[Array, "*batch"]
    noise: Float[Array, "*batch"]
    centre: Float[Array, "*batch"]
    unit: Float[Array, "*batch"]
    mean_centre: Float[Array, "*batch"]

    def prior(self, own: Prior, x: Float[Array, "points inputs"]) -> Prior:
        """The process of (y - centre) / unit at `x`, where the learned one is `own`."""
        x, learned = x / np.sqrt(x.shape[-1]), self.learned > 0
        broad = _BREADTH * jnp.stack([jnp.ones_like(own.mean), own.mean - self.mean_centre], -1)
        return Prior(
            jnp.zeros_like(own.mean),
            jnp.concatenate([broad, self.learned * own.features, (1 - self.learned) * x], -1),
            jnp.where(learned, own.position, self.sharpness * x),
            jnp.where(learned, own.amplitude, 1),
            self.noise * jnp.where(learned, own.noise, 1),
        )


class Verdict(NamedTuple):
    """A process's log-probability of a context, for each block, and the points that it keeps."""

    evidence: Float[Array, "*batch"]
    kept: Bool[Array, "*batch points"]


class Fallback(NamedTuple):
    """The best explanation of one output of a task."""

    hypothesis: Hypothesis
    committee: Committee
    verdict: Verdict

    @classmethod
    def of(
        cls,
        own: Prior | None,
        x: Float[Array, "points inputs"],
        y: Float[Array, " points"],
        mask: Bool[Array, " points"],
    ) -> "Fallback":
        """`own` is the learned process at `x`, if there is one."""
        settings = jnp.array(_GENERIC if own is None else _LEARNED + _GENERIC, y.dtype)
        own = own or _nothing(x)
        centre = _median(y, mask)
        spread = _median(jnp.abs(y - centre), mask)
        spread, mean_centre = jnp.where(spread > 0, spread, 1), masked_mean(own.mean, mask)

        def weigh(setting: Array) -> tuple[Hypothesis, Verdict]:
            hypothesis = Hypothesis(*setting, centre, spread, mean_centre)
            prior = hypothesis.prior(own, x)
            unit = spread / _typical_spread(prior, mask)
            evidence, kept = judge(prior, (y - centre) / unit, mask, jnp.asarray(_DF), unit)
            # The centre was read from the data, so naming it has to be paid for.
            evidence -= jnp.log1p((1 + jnp.abs(centre)) / (_BREADTH * unit))
            return hypothesis._replace(unit=unit), Verdict(evidence, kept)

        hypotheses, verdicts = jax.vmap(weigh)(settings)
        best = jnp.nan_to_num(verdicts.evidence, nan=-jnp.inf).argmax()
        hypothesis, verdict = jax.tree.map(lambda each: each[best], (hypotheses, verdicts))
        y = (y - centre) / hypothesis.unit
        committee = Committee.of(hypothesis.prior(own, x), y, verdict.kept, jnp.asarray(_DF))
        return cls(hypothesis, committee, verdict)

    def predict(self, own: Prior | None, x: Float[Array, "points inputs"]) -> Estimate:
        hypothesis = self.hypothesis
        mean, scale, df = self.committee.predict(hypothesis.prior(own or _nothing(x), x))
        mean, scale = hypothesis.centre + hypothesis.unit * mean, hypothesis.unit * scale
        # The centre used up a degree of freedom. Under 2, there would be no std.
        return Estimate(mean, scale * jnp.sqrt(df / jnp.maximum(df - 1, 1)), jnp.maximum(df - 1, 2.5))


def judge(
    prior: Prior,
    y: Float[Array, " points"],
    mask: Bool[Array, " points"],
    df: Float[Array, ""],
    unit: Float[Array, ""] | float = 1.0,
) -> Verdict:
    """Weighs a process for `y`, which was divided by `unit`, and sets wild points aside."""

    def judge_block(prior: Prior, y: Array, mask: Array) -> Verdict:
        def without_worst(verdict: Verdict, _: None) -> tuple[Verdict, Verdict]:
            paid, kept = verdict
            posterior = condition(prior, y, kept, df)
            residual, scale = posterior.left_out()
            worst = jnp.where(kept, jnp.abs(residual) / scale, -1).argmax()
            # A wild value is as likely to be of any order of magnitude.
            cost = _WILD_COST + jnp.log(jnp.hypot(residual, scale))[worst]
            rest = Verdict(paid - cost, kept.at[worst].set(False))
            return rest, Verdict(paid + posterior.evidence, kept)

        start = Verdict(jnp.zeros((), y.dtype), mask)
        _, verdicts = jax.lax.scan(without_worst, start, length=_MOST_WILD + 1)
        few = 4 * jnp.arange(_MOST_WILD + 1) <= mask.sum()
        best = jnp.where(few, verdicts.evidence, -jnp.inf).argmax()
        return jax.tree.map(lambda each: each[best], verdicts)

    blocks = Blocks.of(prior.position, mask)
    evidence, kept = each_block(judge_block, *blocks.split((prior, y)), blocks.mask)
    used = jnp.maximum(blocks.mask.any(-1).sum(), 1)
    return Verdict((evidence.sum() - mask.sum() * jnp.log(unit)) / used, blocks.join(kept) & mask)


def without_copies(
    rows: Float[Array, "points columns"], mask: Bool[Array, " points"]
) -> Bool[Array, " points"]:
    """`mask`, less the rows that repeat another."""
    bits = jax.lax.bitcast_convert_type(rows.astype(jnp.float32), jnp.uint32)
    factors = np.random.default_rng(0).integers(2**32, size=(1, bits.shape[1]), dtype=np.uint32)
    # Sorting by a hash brings equal rows together.
    order = jnp.lexsort((jnp.sum((bits ^ bits >> 16) * (factors | 1), -1), ~mask))
    before = order[jnp.maximum(jnp.arange(order.shape[0]) - 1, 0)]
    copy = (bits[order] == bits[before]).all(-1) & (order != before)
    return mask & ~jnp.zeros_like(mask).at[order].set(copy)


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
