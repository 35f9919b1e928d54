"""Conv-4 and its hand-written gradients, against the plain forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close
from rounding import rounding_like

from metafun_jax.core.cpu import convolve_and_pool
from metafun_jax.core.precision import careful_products
from metafun_jax.layers.augmentation import augment
from metafun_jax.layers.backbones import Conv4


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


@careful_products()
def plain_block(x, kernel):
    filters = kernel.reshape(3, 3, x.shape[-1], -1)
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=layout)
    return nnx.max_pool(x, (2, 2), (2, 2))


@pytest.fixture(scope="module")
def backbone():
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Conv4((20, 20, 3), 8, rngs=nnx.Rngs(0))))
    return nnx.merge(graph, jax.tree.map(lambda array: jnp.asarray(normal(*array.shape)), shapes))


IMAGES = np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), np.uint8)


@pytest.fixture(params=["cpu", "default"])
def platform(request, monkeypatch):
    """Takes one platform's branch, whatever the machine."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[request.param]())


@pytest.mark.parametrize("shape", [(7, 6, 3), (6, 7, 5), (7, 8, 5), (3, 4, 5)])
def test_values_and_gradients_match_the_plain_form(shape, platform):
    x, kernel = normal(2, 2, *shape), normal(9 * shape[-1], 4)

    def results(block):
        def loss(x, kernel):
            y = jax.vmap(block, (0, None))(x, kernel)
            return jnp.sin(y).sum(), y

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, kernel)

    assert_close(results(careful_products()(convolve_and_pool)), results(plain_block))


def test_equal_values_share_one_gradient(platform):
    centre, x = jnp.eye(9)[:, 4:5], np.ones((1, 2, 2, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda x: convolve_and_pool(x, centre).sum()))(x)
    assert gradient.ravel().tolist() == [1, 0, 0, 0]


def test_images_share_no_statistics(backbone):
    features = jax.jit(lambda x: backbone(x))
    others = np.concatenate([IMAGES[:1], np.zeros_like(IMAGES[1:])])
    assert_close(features(others)[0], features(IMAGES)[0])
    assert np.isfinite(features(others)).all()
    assert not np.allclose(features(IMAGES)[0], features(IMAGES)[1])


def test_bfloat16_training_has_a_gradient_near_the_float32_one():
    backbone = nnx.jit(lambda: Conv4((20, 20, 3), 8, rngs=nnx.Rngs(0)))()

    def gradient():
        return jax.jit(jax.grad(lambda model: jnp.sin(model(IMAGES)).sum()))(backbone)

    exact = gradient()
    with rounding_like("tpu"), jax.default_matmul_precision("BF16_BF16_F32"):
        rounded = gradient()
    assert_close(rounded, exact, tolerance=0.2)
    assert not np.array_equal(rounded.blocks[1].kernel[...], exact.blocks[1].kernel[...])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_gradient_lowers_for_accelerators(backbone, platform):
    gradient = jax.jit(jax.grad(lambda model: model(IMAGES, jax.random.key(0)).sum()))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        text = gradient.trace(backbone).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text


@pytest.mark.parametrize(("side", "width"), [(16, 64), (32, 256), (84, 1600), (224, 1600)])
def test_feature_width(side, width):
    def features():
        return Conv4((side, side, 1), rngs=nnx.Rngs(0))(jnp.zeros((2, side, side, 1)))

    assert jax.eval_shape(features).shape == (2, width)


@pytest.mark.parametrize(("mirror", "share"), [(False, 0), (True, 0.5)])
def test_augmentation_moves_each_image_a_little(mirror, share):
    images = np.zeros((200, 20, 20, 1), np.float32)
    images[:, 8:12, 3:7] = 255
    warped = np.asarray(jax.jit(augment, static_argnums=2)(images, jax.random.key(0), mirror))
    column = warped.sum((1, 3)) @ np.arange(20) / warped.sum((1, 2, 3))
    assert np.mean(column > 10) == pytest.approx(share, abs=0.2 * share)
    moved = np.minimum(column, 19 - column) - 4.5
    assert np.abs(moved).max() < 3.5 and moved.std() > 0.5
