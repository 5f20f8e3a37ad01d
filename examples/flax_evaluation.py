"""A Flax model's loss, accuracy and macro F1 with intervals, from one jitted scan over devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxboot as jb

BATCH = 48 * jax.device_count()
images, digits = load_digits(return_X_y=True)
images = images.astype(np.float32) / 16
train, test = slice(500), slice(500, None)

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))
graph, parameters = nnx.split(model)
optimiser = optax.adam(0.01)


def losses_and_predictions(parameters, x, y):
    logits = nnx.merge(graph, parameters)(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y), logits.argmax(1)


def training_loss(parameters):
    return losses_and_predictions(parameters, images[train], digits[train])[0].mean()


def train_step(carry, _):
    parameters, moments = carry
    updates, moments = optimiser.update(jax.grad(training_loss)(parameters), moments)
    return (optax.apply_updates(parameters, updates), moments), None


(parameters, _), _ = jax.lax.scan(train_step, (parameters, optimiser.init(parameters)), length=100)

macro_f1 = partial(jb.stats.f1, average="macro", classes=10)
statistics = {"loss": jb.stats.mean, "accuracy": jb.stats.mean, "macro F1": macro_f1}
accumulators = {name: jb.Accumulator(statistic, 2000) for name, statistic in statistics.items()}


def rows_of_metrics(parameters, x, y):
    losses, predictions = losses_and_predictions(parameters, x, y)
    return {"loss": losses, "accuracy": predictions == y, "macro F1": (y, predictions)}


@jax.jit
@jax.shard_map(
    mesh=jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,)),
    in_specs=(jax.P(), jax.P(None, "rows")),
    out_specs=jax.P(),
)
def evaluate(parameters, batches):
    """Each device takes its share of every batch, and their states are merged once, at the end."""

    def step(states, batch):
        x, y, is_real = batch
        rows = rows_of_metrics(parameters, x, y)
        return {
            n: a.update(states[n], rows[n], where=is_real) for n, a in accumulators.items()
        }, None

    like = rows_of_metrics(parameters, batches[0][0], batches[1][0])
    states = {name: each.init(0, like=like[name]) for name, each in accumulators.items()}
    states, _ = jax.lax.scan(step, states, batches)
    return {name: each.merge(states[name], axis_name="rows") for name, each in accumulators.items()}


def in_batches(array):
    """Pad the last batch with zeros, which the mask reads as False."""
    padding = jnp.zeros((-len(array) % BATCH, *array.shape[1:]), jnp.asarray(array).dtype)
    return jnp.concatenate([array, padding]).reshape(-1, BATCH, *array.shape[1:])


x, y = images[test], digits[test]
states = evaluate(parameters, tuple(map(in_batches, (x, y, np.ones(len(y), bool)))))
streamed = {name: each.result(states[name]) for name, each in accumulators.items()}

rows = jax.device_get(rows_of_metrics(parameters, x, y))
at_once = {n: jb.bayesian_bootstrap(0, rows[n], f, 2000) for n, f in statistics.items()}
for name in statistics:
    for kind, result in ("in the scan", streamed[name]), ("all at once", at_once[name]):
        low, high = result.interval()
        print(f"{name:>8} {kind}: {result.estimate:.3f} ({low:.3f} to {high:.3f})")
