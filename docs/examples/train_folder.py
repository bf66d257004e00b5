"""Train on a folder of image files at their own sizes, with a progress bar. Run it again to resume.

FOLDER has a subfolder of images for each class. Without one, a small folder of striped pictures is made.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from common import read_photo, set_up_jax
from PIL import Image
from tqdm.auto import tqdm
from train_images import examples, fresh, update

import raggedshard as rs


class ImageFolder:
    """Reads a file only when it is asked for. The shapes come from the files' headers."""

    def __init__(self, folder: Path) -> None:
        self.classes = sorted(path for path in folder.glob("[!.]*") if path.is_dir())
        self.files: list[tuple[Path, int]] = []
        self.shapes: list[tuple[int, int, int]] = []
        for label, subfolder in enumerate(self.classes):
            for path in sorted(subfolder.glob("[!.]*")):
                try:
                    with Image.open(path) as image:
                        turned = image.getexif().get(274, 1) > 4  # The orientation, which `read_photo` applies.
                        self.shapes.append((1, *image.size) if turned else (1, image.height, image.width))
                    self.files.append((path, label))
                except OSError as error:
                    print(f"Skipping {path}: {error}", file=sys.stderr)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.files[index]
        return 4 * read_photo(path).mean(axis=0, keepdims=True) - 2, label


def make_stripes(folder: Path) -> None:
    for number, (image, label) in enumerate(examples(seed=0, count=160)):
        path = folder / ("horizontal", "vertical")[label] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.clip(64 * image[0] + 128, 0, 255).astype(np.uint8)).save(path)


def save(path: Path, step: int, loader: rs.Loader, training: Any) -> None:
    """One file, renamed when it is whole, so that the weights and the loader's state always belong together."""
    with path.with_suffix(".partial").open("wb") as file:
        file.write(json.dumps({"step": step, "loader": loader.state()}).encode() + b"\n")
        eqx.tree_serialise_leaves(file, rs.unshard(training))
    path.with_suffix(".partial").replace(path)


def load(path: Path, loader: rs.Loader, training: Any) -> tuple[int, Any]:
    with path.open("rb") as file:
        header = json.loads(file.readline())
        loader.restore(header["loader"])
        return header["step"], eqx.tree_deserialise_leaves(file, training)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--run", type=Path, default=Path("run"), help="where the checkpoint goes (default: run)")
    parser.add_argument("--steps", type=int, default=60, help="train up to this step (default: 60)")
    options = parser.parse_args()
    set_up_jax()
    options.run.mkdir(parents=True, exist_ok=True)
    if options.folder is None:
        make_stripes(options.run / "stripes")
    images = ImageFolder(options.folder or options.run / "stripes")
    if not images:
        sys.exit(f"{options.folder} has no subfolders with images. Put each class's images in a subfolder.")

    loader = rs.Loader(images, batch_size=16, shuffle=True, shapes=images.shapes, buckets=4)
    checkpoint, number, training = options.run / "checkpoint.eqx", 0, fresh(len(images.classes))
    if checkpoint.exists():
        try:
            number, training = load(checkpoint, loader, training)
        except rs.RaggedError as error:
            sys.exit(f"{checkpoint} is from another run. {error}")
        print(f"Resuming at step {number}")
    (model, state), step, loss = rs.shard(training), rs.jit(update, donate=True), None
    with tqdm(initial=number, total=options.steps, unit="step") as bar:
        while number < options.steps:
            for batch in loader:
                model, state, loss = step(model, state, batch, jax.random.key(number))
                number += 1
                bar.update()
                if number % 10 == 0 or number == options.steps:
                    bar.set_postfix(loss=f"{loss:.3f}")
                    save(checkpoint, number, loader, (model, state))
                if number == options.steps:
                    break
    print(f"Step {number}" + ("" if loss is None else f", loss {loss:.6f}"))


if __name__ == "__main__":
    main()
