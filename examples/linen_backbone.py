"""The model of nnx_backbone.py in Flax Linen: MetaFun goes in through `nnx.bridge.to_linen`."""

import jax
import jax.numpy as jnp
from flax import linen, nnx
from nnx_backbone import FEATURES, WAYS, episodes, fit

from metafun_jax import MetaFunClassifier


class Network(linen.Module):
    @linen.compact
    def __call__(self, x_context, y_context, x_target):
        backbone = linen.Sequential([linen.Dense(64), jnp.abs, linen.Dense(FEATURES)])
        head = nnx.bridge.to_linen(MetaFunClassifier, FEATURES)
        return head(backbone(x_context), y_context, backbone(x_target), ways=WAYS)


def main(steps=300):
    network, key = Network(), jax.random.key(0)
    variables = jax.jit(lambda: network.init(key, *episodes(key)[:3]))()

    def apply(params, *inputs):
        return network.apply(variables | {"params": params}, *inputs)

    return fit(apply, variables["params"], steps)


if __name__ == "__main__":
    print("accuracy before and after:", main())
