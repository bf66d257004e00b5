"""Run an ordinary CNN over photos of many sizes, on all devices, and compare with the plain loop."""

import argparse
from pathlib import Path

import equinox as eqx
import jax
from common import compare_with_loop, load_photos, set_up_jax

import raggedshard as rs


class CNN(eqx.Module):
    """Written for one photo. It knows nothing of batches, padding or masks."""

    features: eqx.nn.Sequential
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 4)
        self.features = eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(3, 16, 5, stride=2, padding=2, key=keys[0]),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.MaxPool2d(3, stride=2, padding=1),
                eqx.nn.Conv2d(16, 32, 3, stride=2, padding=1, key=keys[1]),
                eqx.nn.GroupNorm(4, 32),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.Conv2d(32, 64, 3, stride=2, padding=1, key=keys[2]),
                eqx.nn.Lambda(jax.nn.relu),
            ]
        )
        self.head = eqx.nn.Linear(64, 10, key=keys[3])

    def __call__(self, photo: jax.Array) -> jax.Array:
        return self.head(self.features(photo).mean(axis=(1, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: scikit-image's sample photos")
    photos = list(load_photos(parser.parse_args().folder).values())  # Each is (3, height, width).

    set_up_jax()
    model = CNN(jax.random.key(0))

    # mapped(photos) equals [model(photo) for photo in photos]. With fallback="error", a function that needs a
    # compile for each shape raises, where the default would warn.
    mapped = rs.map(model, fallback="error")
    compare_with_loop(model, mapped, photos, tolerance=1e-4)


if __name__ == "__main__":
    main()
