"""MetaFun in its plain form: r is carried at every point, targets too, through each iteration.

The paper's parts are written here from the equations, and share nothing with the package but the
names of the weights. The parts that only our defaults have are borrowed from the model.
"""

import itertools

import jax
import jax.numpy as jnp

from metafun_jax.core import Context
from metafun_jax.core.losses import anytime_weights
from metafun_jax.core.precision import careful_products
from metafun_jax.layers import Local
from metafun_jax.layers.representation import Representation
from metafun_jax.models.structure import weights_of


def layers(w, name):
    count = sum(key.startswith(f"{name}.layers.") for key in w) // 2
    return [(w[f"{name}.layers.{i}.kernel"], w[f"{name}.layers.{i}.bias"]) for i in range(count)]


def mlp(w, name, x):
    for index, (kernel, bias) in enumerate(layers(w, name)):
        x = (jax.nn.relu(x) if index else x) @ kernel + bias
    return x


def drop(x, rate, key):
    if key is None or not rate:
        return x
    return x * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate)


def cross_entropy(logits, y, smoothing):
    ways = logits.shape[-1]
    wanted = (1 - smoothing) * jax.nn.one_hot(y, ways) + smoothing / ways
    return -(wanted * jax.nn.log_softmax(logits)).sum(-1)


class Plain:
    def __init__(self, model):
        self.model, self.config, self.w = model, model.config, weights_of(model)
        self.classifies = hasattr(model, "metric")

    @careful_products()
    def history(self, x_context, y, x_target, ways=None, mask=None, key=None):
        """The features, the density, the final r and r after 0..T iterations; context first."""
        config, w, n = self.config, self.w, len(x_context)
        x = self.features(jnp.concatenate([x_context, x_target]))
        mask = jnp.ones(n, bool) if mask is None else mask
        context = Context(x[:n], y - self.trend(x_context), mask, ways and jnp.ones(ways, bool))
        pool, density = self.pooling(x, context)
        alpha = w["encoder.step_size"]

        r0 = self.initial(x, key)
        r0 = jnp.broadcast_to(r0, (len(x), r0.shape[-1]))
        r0 = jnp.repeat(r0[:, None], ways, 1) if self.classifies else r0

        def decode(r):
            return self.decode(x[:n], density[:n], r)

        def loss(r):
            return self.point_losses(decode(r), y).mean(where=mask)

        local = Local(context, density[:n], lambda u: -alpha * pool(u)[:n], decode, loss)

        def step(carry, _):
            r, total = carry
            u = self.update(r[:n], local)
            if "encoder.retention" in w:  # Damping takes back a share of a point's earlier updates.
                u -= (1 - jax.nn.sigmoid(w["encoder.retention"])) * total
                total += u
            r -= alpha * pool(u)
            return (r, total), r

        (r, _), later = jax.lax.scan(step, (r0, jnp.zeros_like(r0[:n])), length=config.num_iters)
        return x, density, r, jnp.concatenate([r0[None], later])

    @careful_products()
    def predict(self, x_context, y, x_target, ways=None, mask=None, history=False, key=None):
        keys = (None, None) if key is None else jax.random.split(key)
        x, density, last, r = self.history(x_context, y, x_target, ways, mask, keys[0])
        n = len(x_context)

        def decode(r):
            return self.decode(x[n:], density[n:], r[n:], keys[1])

        return jax.vmap(decode)(r) if history else decode(last)

    @careful_products()
    def task_loss(self, episode, key=None):
        config, n = self.config, len(episode.x_context)
        ways = len(episode.class_mask) if self.classifies else None
        keys = (None, None) if key is None else jax.random.split(key)
        x, density, last, r = self.history(*episode[:3], ways, episode.context_mask, keys[0])

        def loss(r):
            prediction = self.decode(x[n:], density[n:], r[n:], keys[1])
            total = self.point_losses(prediction, episode.y_target).mean(where=episode.target_mask)
            if not self.classifies and config.context_loss:
                fit = self.point_losses(self.decode(x[:n], density[:n], r[:n]), episode.y_context)
                total += fit.mean(where=episode.context_mask)
            return total

        if not config.anytime:
            return loss(last)
        return jax.vmap(loss)(r[1:]) @ anytime_weights(config.num_iters)

    @careful_products()
    def penalty(self):
        config, w, total = self.config, self.w, 0.0
        if config.l2_weight:
            total += (
                config.l2_weight / 2 * sum((w[k] ** 2).sum() for k in w if k.endswith("kernel"))
            )
        if self.classifies and config.orthogonality_weight:
            rows = w["decoder.layer.kernel"]
            rows = rows / jnp.linalg.norm(rows, axis=1, keepdims=True)
            total += (
                config.orthogonality_weight * ((rows @ rows.T - jnp.eye(len(rows))) ** 2).mean()
            )
        return total + (self.model.metric.penalty() if self.classifies and config.metric else 0)

    def trend(self, x):
        return x @ self.w["slopes"] if "slopes" in self.w else 0

    def features(self, x):
        if not self.classifies:
            return x
        if self.config.metric:
            return self.model.metric(x)
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    def initial(self, x, key):
        if self.config.initial == "parametric":
            rate = self.config.dropout if self.classifies else 0
            return mlp(self.w, "encoder.initial.mlp", drop(x, rate, key))
        if self.config.initial == "constant":
            return self.w["encoder.initial.vector"]
        return jnp.zeros(self.model.encoder.initial.repr_dim)

    def pooling(self, x, context):
        w, n, kind = self.w, len(context.x), self.config.pooling
        if kind == "multiscale":
            pooling = self.model.encoder.pooling
            embedded = pooling.embed(x)
            keys = pooling.keys(embedded[:n])
            own, own_density = pooling.context_operator(embedded[:n], keys, context)
            rest, density = pooling.operator(embedded[n:], keys, context.mask)
            return lambda u: jnp.concatenate([own(u), rest(u)]), jnp.concatenate(
                [own_density, density]
            )
        e = mlp(w, "encoder.pooling.embedding", x)
        if kind == "attention":
            k = jax.nn.softmax(e @ e[:n].T / e.shape[-1] ** 0.5, where=context.mask[None])
        else:
            norms = (e**2).sum(-1)
            distances = norms[:, None] + norms[None, :n] - 2 * e @ e[:n].T
            sigma, lengthscale = w["encoder.pooling.sigma"], w["encoder.pooling.lengthscale"]
            k = sigma**2 * jnp.exp(-distances / (2 * lengthscale**2)) * context.mask
        return lambda u: jnp.tensordot(k, u, 1), x[:, :0]

    def update(self, r, local):
        w, (x, y, *_) = self.w, local.context
        if self.config.update == "gradient":
            return w["encoder.update.scale"] * jax.grad(local.loss)(r)
        if self.config.update != "neural":
            return self.model.encoder.update(r, local)
        if not self.classifies:
            return mlp(w, "encoder.update.mlp", jnp.concatenate([r, y, x, local.density], -1))
        m = mlp(w, "encoder.update.message", r)
        h = jnp.concatenate([m, jnp.broadcast_to(m.mean(1, keepdims=True), m.shape)], -1)
        own = jax.nn.one_hot(y, r.shape[1])[..., None]
        positive, negative = (mlp(w, f"encoder.update.{s}", h) for s in ("positive", "negative"))
        return own * positive + (1 - own) * negative

    def decode(self, x, density, r, key=None):
        """Logits, or a mean and a std."""
        config, w = self.config, self.w
        if config.decoder == "none":
            raw = r[..., 0] if self.classifies else r
        elif config.decoder == "linear_weights":
            weights, spread = jnp.split(
                r @ w["decoder.layer.kernel"] + w["decoder.layer.bias"], 2, -1
            )
            if key is not None:
                dropout_key, noise_key = jax.random.split(key)
                x = drop(x, config.dropout, dropout_key)
                offset = (2 / (x.shape[-1] + r.shape[1])) ** 0.5
                std = jnp.maximum(jnp.exp(spread) - 1 + offset, 1e-10)
                weights += std * jax.random.normal(noise_key, weights.shape)
            raw = jnp.einsum("pd,pcd->pc", x, weights)
        elif config.decoder == "conditioned":
            for index, (kernel, bias) in enumerate(layers(w, "decoder")):
                inputs = [jax.nn.relu(raw), r] if index else [r, x, density]
                raw = jnp.concatenate(inputs, -1) @ kernel + bias
        elif config.decoder == "hypernetwork":
            flat, raw = mlp(w, "decoder.mlp", r), x
            outputs = self.model.decoder.sizes[-1][1]
            sizes = [x.shape[-1], *[config.hidden_dim] * (config.num_layers - 1), outputs]
            for index, (a, b) in enumerate(itertools.pairwise(sizes)):
                kernel, bias, flat = jnp.split(flat, [a * b, a * b + b], -1)
                raw = jax.nn.relu(raw) if index else raw
                raw = jnp.einsum("pa,pab->pb", raw, kernel.reshape(-1, a, b)) + bias
        else:
            raw = self.model.decoder(Representation(x, density, r))
        if self.classifies:
            return raw
        mean, spread = jnp.split(raw, 2, -1)
        return mean + self.trend(x), config.min_std + (1 - config.min_std) * jax.nn.softplus(spread)

    def point_losses(self, prediction, y):
        if self.classifies:
            return cross_entropy(prediction, y, self.config.label_smoothing)
        mean, std = prediction
        if self.config.loss == "mse":
            return ((mean - y) ** 2).mean(-1)
        return -jax.scipy.stats.norm.logpdf(y, mean, std).mean(-1)
