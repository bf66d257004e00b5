"""`python -m bench.pretrained`: the MiniLM example against sentence-transformers, which must be installed."""
# pyright: reportMissingImports=false

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import raggedshard as rs
from bench.harness import measure
from bench.harness.worker import wait_until_idle
from bench.workloads import sizes

_COUNT, _REPEATS = 1024, 5


def _texts(words: list[str]) -> list[str]:
    """Random words, as many as give about the lengths of the `sentences` workload."""
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(words, max(1, length - 2))) for (length,) in sizes.sentences(rng, _COUNT)]


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.pretrained", description=__doc__).parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    sys.path.append(str(Path(__file__).parents[2] / "docs" / "examples"))
    import sentences as example
    from sentence_transformers import SentenceTransformer

    peer: Any = SentenceTransformer(example.MODEL, device="cpu")
    mapped = rs.map(example.MiniLM(example.load_file(example.hf_hub_download(example.MODEL, "model.safetensors"))))
    texts = _texts([word for sentence in example.SENTENCES for word in sentence.split() if word.isalpha()])

    def ours(texts: list[str]) -> np.ndarray:
        return np.stack(mapped([np.array(ids, np.int32) for ids in peer.tokenizer(texts)["input_ids"]]))

    runners = {"raggedshard": ours, "sentence-transformers": peer.encode}
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(1 + _REPEATS):
        answers = []
        for name, run in runners.items():
            start = time.perf_counter()
            answers.append(run(texts))
            seconds[name].append(time.perf_counter() - start)
            wait_until_idle()
        measure.check("raggedshard", *answers, tolerance=1e-3)
    for name, (first, *warm) in seconds.items():
        ratio = statistics.median(warm) / statistics.median(seconds["raggedshard"][1:])
        print(f"{name}: first call {first:.1f} s, warm {statistics.median(warm):.2f} s, {ratio:.2f} times ours")


if __name__ == "__main__":
    main()
