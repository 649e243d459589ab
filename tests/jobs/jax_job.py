"""A JAX loop with no torch and no loader. The argument says how it gets its batches."""

import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 700 if sys.argv[1] == "hidden" else 16


def read_batch(seconds):
    time.sleep(seconds)  # the read
    return np.ones((WIDTH, WIDTH), np.float32)


def update(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(batch @ w @ w @ w).mean())(weights)
    return weights - 1e-6 * gradient, loss


weights = jnp.eye(WIDTH)
step = update if sys.argv[1] == "eager" else jax.jit(update)
if sys.argv[1] == "compiled":
    step = step.lower(weights, read_batch(0)).compile()
for _ in itertools.count():
    if sys.argv[1] == "argument":
        weights, loss = step(weights, read_batch(0.03))
        continue
    earlier = weights
    batch = read_batch(0.008 if sys.argv[1] == "hidden" else 0.03)
    earlier.block_until_ready()
    weights, loss = step(weights, batch)
