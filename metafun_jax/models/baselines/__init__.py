"""The models that MetaFun is compared with, each written from its paper."""

from metafun_jax.models.baselines.anp import ANP
from metafun_jax.models.baselines.cnp import CNP
from metafun_jax.models.baselines.leo import LEO
from metafun_jax.models.baselines.maml import MAMLClassifier, MAMLRegressor
from metafun_jax.models.baselines.metaoptnet import MetaOptNet
from metafun_jax.models.baselines.protonet import ProtoNet

__all__ = ["ANP", "CNP", "LEO", "MAMLClassifier", "MAMLRegressor", "MetaOptNet", "ProtoNet"]
