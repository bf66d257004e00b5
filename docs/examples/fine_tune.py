"""Fine-tune a pretrained ResNet-18, with live batch statistics, to tell photos from their negatives."""

import argparse
import time
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import load_photos, set_up_jax
from huggingface_hub import hf_hub_download
from resnet import MODEL, Weights, load_config
from safetensors.numpy import load_file

import raggedshard as rs

Statistics = dict[str, jax.Array]
MOMENTUM, LONGEST_SIDE = 0.9, 96


def features(params: Any, photo: jax.Array, running: Statistics) -> tuple[jax.Array, Statistics]:
    """ResNet-18 in training mode, on one photo. The weights keep the checkpoint's names."""
    running = dict(running)

    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = params[f"{conv}.weight"]
        margin = kernel.shape[-1] // 2
        x = jax.lax.conv_general_dilated(x[None], kernel, (stride, stride), [(margin, margin)] * 2)[0]
        # Sums and counts, so that every pixel of the batch weighs the same, as it did in pretraining.
        pixels, sums, squares = jax.lax.psum((x[0].size, x.sum(axis=(1, 2)), (x * x).sum(axis=(1, 2))), "batch")
        mean = sums / pixels
        variance = jnp.maximum(squares / pixels - mean**2, 0)
        for name, value in ((f"{norm}.running_mean", mean), (f"{norm}.running_var", variance)):
            running[name] = MOMENTUM * running[name] + (1 - MOMENTUM) * value
        scale = params[f"{norm}.weight"] * jax.lax.rsqrt(variance + 1e-5)
        return (x - mean[:, None, None]) * scale[:, None, None] + params[f"{norm}.bias"][:, None, None]

    x = eqx.nn.MaxPool2d(3, stride=2, padding=1)(jax.nn.relu(layer(photo, "conv1", "bn1", 2)))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0.weight" in params
        y = jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        skipped = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = jax.nn.relu(layer(y, f"{block}.conv2", f"{block}.bn2") + skipped)
    return x.mean(axis=(1, 2)), running


def loss_of_one(tuned: Any, example: Any, frozen: Any, running: Statistics) -> tuple[jax.Array, Statistics]:
    photo, negative = example
    found, running = features(tuned | frozen, photo, running)
    return optax.sigmoid_binary_cross_entropy(found @ tuned["head"], negative), running


def divide(weights: Weights, tuned_from: int) -> tuple[Any, Any, Any]:
    """The weights to tune, with a new head; those that stay; and the running statistics."""
    running = {name: value for name, value in weights.items() if ".running_" in name}
    rest = {name: x for name, x in weights.items() if name.endswith(("weight", "bias")) and not name.startswith("fc.")}
    tuned = {name: x for name, x in rest.items() if (int(name[5]) if name.startswith("layer") else 0) >= tuned_from}
    frozen = {name: value for name, value in rest.items() if name not in tuned}
    return jax.device_put((tuned | {"head": np.zeros(512, np.float32)}, frozen, running))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: scikit-image's sample photos")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--tune-from", type=int, default=4, choices=range(5), help="the first stage to tune; 0 for all")
    options = parser.parse_args()
    photos = load_photos(options.folder).values()

    set_up_jax()
    config = load_config(MODEL)["pretrained_cfg"]
    mean, std = (np.array(config[name], np.float32)[:, None, None] for name in ("mean", "std"))
    steps = [-(-max(photo.shape) // LONGEST_SIDE) for photo in photos]  # Smaller, so that a CPU will do.
    small = [photo[:, ::step, ::step] for photo, step in zip(photos, steps)]
    examples = [
        ((abs(negative - x) - mean) / std, negative) for x in small for negative in np.arange(2, dtype=np.float32)
    ]
    loader = rs.Loader(examples, batch_size=16, shuffle=True, shapes=[x.shape for x, _ in examples], buckets=4)

    tuned, frozen, running = divide(load_file(hf_hub_download(MODEL, "model.safetensors")), options.tune_from)
    optimiser = optax.adam(3e-3)
    gradient = rs.value_and_grad(
        loss_of_one, in_axes=(None, 0, None), has_aux=True, axis_name="batch", out_axes=None, fallback="error"
    )

    @rs.jit
    def train(tuned: Any, moments: Any, running: Statistics, frozen: Any, batch: rs.Batch) -> Any:
        (loss, running), grads = gradient(tuned, batch, frozen, running)
        updates, moments = optimiser.update(grads, moments)
        return optax.apply_updates(tuned, updates), moments, running, loss

    print(f"{len(examples)} photos of {len({x.shape for x, _ in examples})} shapes")
    moments = optimiser.init(tuned)
    for epoch in range(options.epochs):
        start, losses = time.perf_counter(), []
        for batch in loader:
            tuned, moments, running, loss = train(tuned, moments, running, frozen, batch)
            losses.append(float(loss))
        print(f"Epoch {epoch + 1}: loss {np.mean(losses):.3f}, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
