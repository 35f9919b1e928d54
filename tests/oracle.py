"""MetaFun in its plain form: r is carried at every point, targets too, through each iteration.

The paper's parts are written here from the equations, and share nothing with the package but the
names of the weights. `Plain`, which the benchmark races, borrows the parts that only our defaults
have, tuning and all. `Reference`, which the tests trust, writes those from their equations too.
"""

import itertools

import jax
import jax.numpy as jnp

from metafun_jax.core import Context
from metafun_jax.core.likelihoods import StudentT
from metafun_jax.core.precision import careful_products
from metafun_jax.layers import Local
from metafun_jax.layers.representation import Representation
from metafun_jax.models.objective import anytime_weights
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
        self.start = getattr(model, "start", None)

    @careful_products()
    def history(self, x_context, y, x_target, ways=None, mask=None, key=None):
        """The features, the density, the final r and r after 0..T iterations; context first."""
        config, w, n = self.config, self.w, len(x_context)
        x = self.features(jnp.concatenate([x_context, x_target]))
        mask = jnp.ones(n, bool) if mask is None else mask
        shown, guess = y - self.trend(x_context), None
        if self.start:
            started, own, shown = self.start.at_context(Context(x_context, y, mask), None)
            guesses = own, self.start.at_targets(started, x_target)
            guess = jax.tree.map(lambda *parts: jnp.concatenate(parts), *guesses)
            x = guess.x
        context = Context(x[:n], shown, mask, ways and jnp.ones(ways, bool))
        pool, density = self.pooling(x, context)
        alpha = w["encoder.step_size"]

        r0 = self.initial(x, key)
        r0 = jnp.broadcast_to(r0, (len(x), r0.shape[-1]))
        r0 = jnp.repeat(r0[:, None], ways, 1) if self.classifies else r0
        if guess:  # The guess goes along with x, for `decode` to take off again.
            r0, x = r0 + guess.r, jnp.concatenate([x, guess.mean, guess.scale, guess.df], -1)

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
        if self.classifies and config.metric:
            total += 0.02 * ((4 / len(w["metric.shift"]) * w["metric.correction"]) ** 2).sum()
        return total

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
        """Logits, or a mean and a std, and then any degrees of freedom."""
        config, w = self.config, self.w
        if self.start:
            x, guess = jnp.split(x, [self.model.input_width], -1)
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
            raw = self.default_decoder(x, density, r)
        if self.classifies:
            return raw
        if self.start:
            mean, scale, df = jnp.split(guess, 3, -1)
            raw = StudentT.standard_raw(df) + w["start.correction"] * raw
            standard = StudentT.from_raw(raw, config.min_std)
            return mean + scale * standard.mean, scale * standard.std, standard.df
        mean, spread = jnp.split(raw, 2, -1)
        return mean + self.trend(x), config.min_std + (1 - config.min_std) * jax.nn.softplus(spread)

    def default_decoder(self, x, density, r):
        class_mask = jnp.ones(r.shape[1], bool) if self.classifies else None
        return self.model.decoder(Representation(x, density, class_mask, r), None)

    def point_losses(self, prediction, y):
        if self.classifies:
            return cross_entropy(prediction, y, self.config.label_smoothing)
        if self.start:
            return StudentT(*prediction).loss(y)
        mean, std = prediction
        if self.config.loss == "mse":
            return ((mean - y) ** 2).mean(-1)
        return -jax.scipy.stats.norm.logpdf(y, mean, std).mean(-1)


class Reference(Plain):
    """The defaults too are written out here, pair by pair, with no thought for speed."""

    def features(self, x):
        if not (self.classifies and self.config.metric):
            return super().features(x)
        w, width = self.w, x.shape[-1]
        if width > 32:
            x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        z = (x - w["metric.mean"]) @ w["metric.matrix"]
        z = z + 4 / width * (z @ w["metric.correction"] + w["metric.shift"])
        z = jnp.column_stack([z, jnp.exp(w["metric.log_lift"]) * jnp.ones(len(z))])
        return z / jnp.linalg.norm(z, axis=-1, keepdims=True)

    def pooling(self, x, context):
        if self.config.pooling != "multiscale":
            return super().pooling(x, context)
        return (self.sphere if self.classifies else self.rotary)(x, context)

    def rotary(self, x, context):
        """Each head's channels are complex numbers, and its kernel has a phase."""
        scales = jnp.exp(self.w["encoder.pooling.log_lengthscale"])
        gaps = (context.x[None] - x[:, None])[None] / scales[:, None, None]
        k = jnp.exp(-0.5 * (gaps**2).sum(-1)) * context.mask
        phases = jnp.einsum("hqcd,hdf->hqcf", gaps, self.w["encoder.pooling.frequency"])
        mass = k.sum(-1)

        def pool(u):
            parts = u.reshape(len(u), len(scales), 2, -1)
            weights = (k / (mass[..., None] + 1))[..., None] * jnp.exp(1j * phases)
            pooled = jnp.einsum("hqcf,chf->qhf", weights, parts[:, :, 0] + 1j * parts[:, :, 1])
            return jnp.stack([pooled.real, pooled.imag], 2).reshape(len(x), -1)

        return pool, jnp.log((1 + mass) / (1 + mass / 8)).T

    def sphere(self, x, context):
        n, cosine = len(context.x), x @ context.x.T
        sharpness = jnp.exp(self.w["encoder.pooling.log_sharpness"])
        kernels = jnp.stack([cosine, *(jnp.exp(each * (cosine - 1)) for each in sharpness)], -1)
        k = kernels @ jax.nn.softmax(self.w["encoder.pooling.mix"])
        nearest = (k[:n] * (1 - jnp.eye(n))).max(-1)
        sizes = (context.y[:, None] == context.y).sum(-1)
        k = k.at[:n].add(-jnp.diag(0.75 * (1 - sizes / sizes.max()) * (1 - nearest)))
        return lambda u: jnp.tensordot(k, u, 1), x[:, :0]

    def update(self, r, local):
        x, y, *_ = local.context
        if self.config.update == "residual":
            return self.residual("encoder.update", r, x, jnp.column_stack([3 * y, local.density]))
        if self.config.update != "descent":
            return super().update(r, local)
        logits, own = r[..., 0], jax.nn.one_hot(y, r.shape[1])
        p, share = jax.nn.softmax(logits), 1 / (y[:, None] == y).sum(-1, keepdims=True)
        gap = jnp.tanh((logits - logits.max(-1, keepdims=True)) / 4)
        gate = jnp.stack([p, own, gap, share * jnp.ones_like(p)], -1)
        for index, (kernel, bias) in enumerate(layers(self.w, "encoder.update.gate")):
            gate = (jax.nn.silu(gate) if index else gate) @ kernel + bias
        error = (p - own) * (1 + jnp.tanh(gate[..., 0]))
        u = (share * (error - p * error.sum(-1, keepdims=True)))[..., None]

        def loss_after(length):
            return share[:, 0] @ cross_entropy((r + local.effect(length * u))[..., 0], y, 0)

        lengths = 30 / 2 ** jnp.arange(7)
        return lengths[jax.vmap(loss_after)(lengths).argmin()] * u

    def default_decoder(self, x, density, r):
        if self.classifies:
            return jnp.exp(self.w["decoder.log_scale"]) * r[..., 0]
        return self.residual("decoder", r, x, density)

    def residual(self, owner, r, x, side):
        w = {name.removeprefix(f"{owner}.network."): array for name, array in self.w.items()}
        side_weights, bias = w["side_weights"][:-1], w["side_weights"][-1]
        h = jax.nn.silu(r @ w["first.kernel"] + x @ w["x_weights"] + side @ side_weights + bias)
        for i in range(self.config.num_layers - 1):
            h = h + jax.nn.silu(h @ w[f"hidden.{i}.kernel"] + w[f"hidden.{i}.bias"])
        return h @ w["last.kernel"] + w["last.bias"]
