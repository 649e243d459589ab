"""A JAX job with no torch, whose table is built anew for each batch. The argument is its style."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

STYLE = sys.argv[1]
IMAGES = np.random.default_rng(0).integers(0, 256, (320, 16, 16, 3), np.uint8)


def gains():
    time.sleep(0.02)
    return np.linspace(0.5, 1, 3, dtype=np.float32)


def batches():
    for chosen in np.random.permutation(len(IMAGES)).astype(np.int32).reshape(-1, 8):
        yield {"image": IMAGES[chosen] * gains() / 255, "label": chosen % 5, "spare": chosen}


def loss_of(weights, batch, keys):
    key = keys.pop()  # a second call would fail, as with Flax NNX
    hidden = batch["image"].reshape(8, -1) @ weights
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    with jax.debug_nans(False):  # as inside jax.nn.logsumexp
        loss = -(jax.nn.log_softmax(hidden) * jax.nn.one_hot(batch["label"], 5)).mean()
    return loss, (hidden.argmax(1) == batch["spare"]).sum()


def update(weights, batch, key):
    (loss, _), gradient = jax.value_and_grad(loss_of, has_aux=True)(weights, batch, [key])
    return weights - 0.01 * gradient, loss


def update_twice(weights, batch, key):
    return jax.lax.scan(lambda each, _: update(each, batch, key), weights, length=2)


step = update
if STYLE == "pmap":
    jax.config.update("jax_num_cpu_devices", 2)
    mapped = jax.pmap(update, "devices", in_axes=(None, 0, None), out_axes=0)

    def step(weights, batch, key):
        # Only the second device gets the batch, so a proof must look at both.
        both = jax.tree.map(lambda each: np.stack([0 * each, each]), batch)
        return weights, mapped(weights, both, key)[1]

elif STYLE != "eager":
    step = jax.jit(update_twice if STYLE == "scan" else update, donate_argnums=0)
weights = jnp.zeros((768, 5))
for epoch in range(2):
    for batch in batches():
        weights, loss = step(weights, batch, jax.random.key(epoch))
        time.sleep(0.01)
