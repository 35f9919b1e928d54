"""Computing on the host while an accelerator trains."""

import contextlib
import functools
from typing import Any

import jax
from jaxlib import xla_client


def on_host() -> contextlib.AbstractContextManager:
    """A context in which JAX computes on the host, in a queue that no training step holds up."""
    return jax.default_device(_host())


@functools.cache
def _host() -> jax.Device:
    # JAX starts no CPU backend of its own under JAX_PLATFORMS=cuda.
    client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]
