"""What the MetaFun regressor and classifier share."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.metafun import MetaFunConfig
from metafun_jax.core.episode import Episode
from metafun_jax.core.penalties import l2_penalty
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import initial
from metafun_jax.layers.encoder import FunctionalEncoder
from metafun_jax.layers.learner import Iterative
from metafun_jax.layers.mlp import MLP
from metafun_jax.layers.pooling import AttentionPooling, KernelPooling, Pooling
from metafun_jax.layers.updates import Update
from metafun_jax.models.base import Model
from metafun_jax.models.objective import Objective


class MetaFun(Iterative, Model):
    """A functional encoder and a decoder, trained by an `Objective`."""

    config: MetaFunConfig
    encoder: FunctionalEncoder
    objective: Objective

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        if type(self).task_loss is not Model.task_loss:
            raise MetaFunError("the objective would skip your task_loss; override point_losses")
        return self.objective.losses(self, episodes, self.point_losses, key)

    def penalty(self) -> Float[Array, ""] | float:
        if not self.config.l2_weight:
            return 0.0
        dense = [module for _, module in nnx.iter_modules(self) if isinstance(module, nnx.Linear)]
        return self.config.l2_weight * l2_penalty(layer.kernel[...] for layer in dense)


def make_pooling(
    config: MetaFunConfig, x_dim: int, width: int, multiscale: Callable[[], Pooling], rngs: nnx.Rngs
) -> Pooling:
    def embedding() -> MLP:
        return MLP(x_dim, [width] * config.embedding_layers, rngs=rngs)

    make: dict[str, Callable[[], Pooling]] = {
        "multiscale": multiscale,
        "attention": lambda: AttentionPooling(embedding()),
        "deep_kernel": lambda: KernelPooling(embedding()),
        "se_kernel": KernelPooling,
    }
    return make[config.pooling]()


def make_encoder(
    config: MetaFunConfig,
    x_dim: int,
    repr_dim: int,
    dropout: float,
    update: Update,
    pooling: Pooling,
    rngs: nnx.Rngs,
    damping: bool = False,
) -> FunctionalEncoder:
    widths = [*[config.hidden_dim] * config.num_layers, repr_dim]
    make_initial: dict[str, Callable[[], initial.Initial]] = {
        "zero": lambda: initial.ZeroInitial(repr_dim),
        "constant": lambda: initial.ConstantInitial(repr_dim, rngs=rngs),
        "parametric": lambda: initial.ParametricInitial(MLP(x_dim, widths, rngs=rngs), dropout),
    }
    return FunctionalEncoder(
        make_initial[config.initial](),
        update,
        pooling,
        num_iters=config.num_iters,
        step_size=config.step_size,
        damped_channels=repr_dim if damping else 0,
    )
