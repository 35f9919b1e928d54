"""The Student-t process as a model of its own."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.metafun import ProcessConfig
from metafun_jax.core import Context
from metafun_jax.core.committee import Committee
from metafun_jax.core.episode import Episode
from metafun_jax.core.likelihoods import StudentT
from metafun_jax.layers.learner import map_tasks
from metafun_jax.layers.process import Process
from metafun_jax.models.base import Model

_POINTS = 48  # As many as a default episode has, which brings the loss near that of one point.


class ProcessRegressor(Model):
    """The rule that MetaFun starts from on tables, with no iterations. It predicts a `StudentT`.

    Args:
      x_dim: the number of inputs.
      y_dim: the number of outputs.
      config: its options.
      rngs: draws the starting weights.

    >>> model = ProcessRegressor(x_dim=2, y_dim=1, rngs=nnx.Rngs(0))
    >>> model(jnp.ones((5, 2)), jnp.ones((5, 1)), jnp.ones((7, 2))).mean.shape
    (7, 1)
    """

    likelihood = StudentT
    reads_gaps = True

    def __init__(
        self, x_dim: int, y_dim: int, config: ProcessConfig = ProcessConfig(), *, rngs: nnx.Rngs
    ):
        self.input_width, self.output_width = x_dim, y_dim
        self.process = Process(x_dim, y_dim, config.min_std, rngs=rngs)

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[Committee, Array]:
        return self.process.condition(context), jnp.zeros((1,) * history)

    def predict_task(
        self, memory: Committee, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> StudentT:
        return StudentT.of_scale(*self.process.predict(memory, x))

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        return process_losses(self.process, episodes)


def process_of(model: Model) -> Process | None:
    """The process that a regressor is, or starts from."""
    process = getattr(model, "process", None)
    return process if isinstance(process, Process) else None


def process_losses(process: Process, episodes: Episode) -> Float[Array, "*batch"]:
    """The negative log marginal likelihood of all an episode's points, context and targets alike.

    It is divided by a constant, so that a task counts by the rows that it has.
    """

    def loss(episode: Episode, key: PRNGKeyArray | None) -> Array:
        sides = episode.context, episode.targets
        points = jax.tree.map(lambda *parts: jnp.concatenate(parts), *sides)
        return -process.condition(points).members.evidence.sum() / (_POINTS * points.y.shape[-1])

    return map_tasks(loss, episodes.batch, episodes, None)
