"""Computing on the host while an accelerator trains."""

import contextlib
import functools

import jax
from jaxlib import xla_client


def on_host() -> contextlib.AbstractContextManager:
    """A context in which JAX computes on the host, in a queue that no training step holds up."""
    return jax.default_device(_host())


@functools.cache
def _host() -> jax.Device:
    # JAX starts no CPU backend of its own under JAX_PLATFORMS=cuda.
    return xla_client.make_cpu_client(num_devices=1).local_devices()[0]
