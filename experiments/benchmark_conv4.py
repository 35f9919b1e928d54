"""Times a Conv-4 training step beside the same network in PyTorch, if that is installed.

A step is the forward pass, a prototypical loss, the gradient and Adam, on the same weights and
images, in float32 and without augmentation. PyTorch gets the better of its two memory layouts.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from metafun_jax.cli.runtime import keep_freed_memory
from metafun_jax.layers.backbones import Conv4

# Episodes, ways, images a class (the first is the context), and the shape of an image.
CASES = {
    "28x28x1, 120 images": (2, 20, 3, (28, 28, 1)),
    "32x32x3, 100 images": (2, 5, 10, (32, 32, 3)),
    "84x84x3, 50 images": (1, 5, 10, (84, 84, 3)),
}
Step = Callable[[], float]  # Takes a step, and returns its loss.


def jax_step(backbone: Conv4, images: np.ndarray) -> Step:
    graph, params = nnx.split(backbone)
    params = jax.tree.map(jnp.copy, params)
    optimizer = optax.adam(1e-3)
    state, images = (params, optimizer.init(params)), jnp.asarray(images)

    def episode_loss(params: nnx.State, x: jax.Array) -> jax.Array:
        z = nnx.merge(graph, params)(x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)
        logits = -jnp.mean((z[:, 1:, None] - z[None, None, :, 0]) ** 2, -1)
        return -jnp.diagonal(jax.nn.log_softmax(logits), axis1=0, axis2=2).mean()

    def update(state: tuple, images: jax.Array) -> tuple[tuple, jax.Array]:
        params, moments = state
        losses = jax.vmap(episode_loss, (None, 0))  # Over episodes, as the trainer does.
        loss, grads = jax.value_and_grad(lambda params: losses(params, images).mean())(params)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    compiled = jax.jit(update, donate_argnums=0)

    def step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, images))
        return float(loss)

    return step


def torch_step(backbone: Conv4, images: np.ndarray, channels_last: bool) -> Step:
    import torch
    from torch import nn

    layers = []
    for block in backbone.blocks:
        kernel = np.array(block.kernel[...]).reshape(3, 3, -1, block.kernel.shape[-1])
        conv = nn.Conv2d(*kernel.shape[2:], 3, padding=1, bias=False)
        conv.weight.data = torch.tensor(kernel).permute(3, 2, 0, 1).contiguous()
        layers += [conv, nn.MaxPool2d(2), nn.GroupNorm(1, conv.out_channels), nn.ReLU(True)]
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = nn.Sequential(*layers[:-1]).to(device, memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=not channels_last)
    pixels = torch.tensor(images, device=device).flatten(0, 2).permute(0, 3, 1, 2)
    pixels = pixels.clone(memory_format=layout)

    def step() -> float:
        x = pixels.float()
        z = network((x - x.mean((1, 2, 3), keepdim=True)) / 64).reshape(*images.shape[:3], -1)
        logits = -((z[:, :, 1:, None] - z[:, None, None, :, 0]) ** 2).mean(-1)
        loss = -logits.log_softmax(-1).diagonal(dim1=1, dim2=3).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def milliseconds(step: Step, repeats: int, clock: Callable[[], float]) -> float:
    times = []
    for _ in range(repeats):
        start = clock()
        step()
        times.append(clock() - start)
    return 1000 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--cpu_time", action="store_true", help="For a busy machine.")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    keep_freed_memory()  # As `metafun train` does. It serves both libraries.

    print(f"Median ms a step on {jax.devices()[0].device_kind}\n")
    print("| Batch | Ours | PyTorch | Speed-up |\n|---|---|---|---|")
    for name, (*sizes, shape) in CASES.items():
        images = np.random.default_rng(0).integers(0, 256, (*sizes, *shape), np.uint8)
        backbone = Conv4(shape, rngs=nnx.Rngs(0))
        steps = [jax_step(backbone, images)]
        if importlib.util.find_spec("torch"):
            steps += [torch_step(backbone, images, last) for last in (False, True)]
        # Equal losses after an update show that the networks and their gradients are the same.
        losses = [(step(), step()) for step in steps]
        np.testing.assert_allclose(losses, [losses[0]] * len(steps), rtol=1e-2)
        ours, *theirs = (milliseconds(step, options.repeats, clock) for step in steps)
        beside = f"{min(theirs):.1f} | {min(theirs) / ours:.2f}x" if theirs else "not installed |"
        print(f"| {name} | {ours:.1f} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
