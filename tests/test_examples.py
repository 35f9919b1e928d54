import linen_backbone
import nnx_backbone
import own_code
import pytest

import metafun_jax


@pytest.mark.parametrize("example", [nnx_backbone, linen_backbone])
def test_a_backbone_learns_through_metafun(example):
    before, after = example.main()
    assert before < 0.6 and after > 0.75


@pytest.mark.parametrize(
    "episode_fn", [own_code.jax_lines, own_code.numpy_lines], ids=["jax", "numpy"]
)
def test_a_model_factory_and_an_episode_function(tmp_path, episode_fn):
    mse, prediction = own_code.main(tmp_path, episode_fn)
    assert mse < 0.1  # The tasks' variance is 4/3.
    assert prediction == pytest.approx(0.5, abs=0.2)
    with pytest.raises(metafun_jax.MetaFunError, match="model_factory"):
        metafun_jax.load(tmp_path)
