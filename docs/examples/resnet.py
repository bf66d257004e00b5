"""Label photos at their own sizes with a pretrained ResNet-18, downloaded from the Hugging Face hub."""

import argparse
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import compare_with_loop, load_photos, set_up_jax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import raggedshard as rs

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # Its configuration names the same 1,000 ImageNet classes.

Weights = dict[str, np.ndarray]


def load_conv(weights: Weights, conv: str, norm: str, stride: int = 1) -> eqx.nn.Conv2d:
    """A convolution with the batch norm that follows it folded in, as is usual for inference."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
    kernel = weights[f"{conv}.weight"] * scale[:, None, None, None]
    outputs, inputs, size, _ = kernel.shape
    layer = eqx.filter_eval_shape(
        eqx.nn.Conv2d, inputs, outputs, size, stride, padding=size // 2, key=jax.random.key(0)
    )
    return eqx.tree_at(lambda c: (c.weight, c.bias), layer, jax.device_put((kernel, bias[:, None, None])))


class Block(eqx.Module):
    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d
    shortcut: eqx.nn.Conv2d | eqx.nn.Identity

    def __init__(self, weights: Weights, name: str) -> None:
        halves = f"{name}.downsample.0.weight" in weights
        self.first = load_conv(weights, f"{name}.conv1", f"{name}.bn1", stride=2 if halves else 1)
        self.second = load_conv(weights, f"{name}.conv2", f"{name}.bn2")
        if halves:
            self.shortcut = load_conv(weights, f"{name}.downsample.0", f"{name}.downsample.1", stride=2)
        else:
            self.shortcut = eqx.nn.Identity()

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(self.second(jax.nn.relu(self.first(x))) + self.shortcut(x))


class ResNet18(eqx.Module):
    """From one (3, height, width) photo, with values from 0 to 1, to its 1,000 logits."""

    mean: jax.Array
    std: jax.Array
    stem: eqx.nn.Conv2d
    pool: eqx.nn.MaxPool2d
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, weights: Weights, mean: list[float], std: list[float]) -> None:
        self.mean = jnp.array(mean)[:, None, None]
        self.std = jnp.array(std)[:, None, None]
        self.stem = load_conv(weights, "conv1", "bn1", stride=2)
        self.pool = eqx.nn.MaxPool2d(3, stride=2, padding=1)
        self.blocks = [Block(weights, f"layer{stage}.{index}") for stage in (1, 2, 3, 4) for index in (0, 1)]
        head = eqx.filter_eval_shape(eqx.nn.Linear, 512, 1000, key=jax.random.key(0))
        values = jax.device_put((weights["fc.weight"], weights["fc.bias"]))
        self.head = eqx.tree_at(lambda layer: (layer.weight, layer.bias), head, values)

    def __call__(self, photo: jax.Array) -> jax.Array:
        x = self.pool(jax.nn.relu(self.stem((photo - self.mean) / self.std)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def load_config(repository: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: scikit-image's sample photos")
    photos = load_photos(parser.parse_args().folder)

    set_up_jax()
    config = load_config(MODEL)["pretrained_cfg"]
    model = ResNet18(load_file(hf_hub_download(MODEL, "model.safetensors")), config["mean"], config["std"])
    class_names = load_config(CLASS_NAMES)["id2label"]

    mapped = rs.map(model, fallback="error")
    results = compare_with_loop(model, mapped, list(photos.values()), tolerance=1e-3)

    print()
    for (name, photo), logits in zip(photos.items(), results):
        label = class_names[str(logits.argmax())].split(",")[0]
        _, height, width = photo.shape
        print(f"{name:<24}{width:>5} x {height:<5}{jax.nn.softmax(logits).max():>5.0%}  {label}")


if __name__ == "__main__":
    main()
