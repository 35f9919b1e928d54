"""Makes the CPU round the factors of its products as an accelerator does."""

import contextlib
import functools
from unittest import mock

from jax import lax
from jax._src.interpreters import mlir

# Bits of mantissa that a factor keeps. A TPU's HIGH takes two bfloat16 numbers for one.
BFLOAT16 = {lax.DotAlgorithmPreset.BF16_BF16_F32: 7}
BITS = {
    "cpu": {},
    "tpu": {None: 7, lax.Precision.DEFAULT: 7, lax.Precision.HIGH: 15} | BFLOAT16,
    "gpu": {None: 10, lax.Precision.DEFAULT: 10, lax.Precision.HIGH: 10} | BFLOAT16,
}


@contextlib.contextmanager
def rounding_like(device):
    """Functions that are first compiled in this context round as the `device` would.

    On a real accelerator, they round as that does.
    """
    bits = BITS[device]

    def lower(exact, ctx, *factors, precision, **params):
        asked = precision[0] if isinstance(precision, tuple) else precision
        if asked in bits and all(aval.dtype == "float32" for aval in ctx.avals_in):
            rounded = functools.partial(
                lax.reduce_precision, exponent_bits=8, mantissa_bits=bits[asked]
            )
            both = mlir.lower_fun(lambda left, right: (rounded(left), rounded(right)))
            factors = both(ctx.replace(avals_out=ctx.avals_in), *factors)
        return exact(ctx, *factors, precision=None, **params)

    rules, replaced = mlir._platform_specific_lowerings["cpu"], {}
    for primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
        entry = rules[primitive]
        replaced[primitive] = type(entry)(functools.partial(lower, entry.rule), entry.inline)
    with mock.patch.dict(rules, replaced):
        yield
