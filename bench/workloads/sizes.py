"""Seeded item sizes that resemble real data sets. Each generator returns one row per item."""

import numpy as np

# Quantile tables, {probability: value}, rounded from 10,000 ImageNet 2012 validation images, 10,000
# IMDB test reviews and 4,026 WikiText-2 paragraphs. Each ends at the largest value seen, so the tails are as heavy as
# the real ones.
# fmt: off
_LONG_SIDE = {  # 84% of the images are exactly 500 pixels on their longer side.
    0: 80, 0.0035: 146, 0.007: 200, 0.0175: 300, 0.035: 384, 0.0525: 448, 0.07: 500, 0.91: 500,
    0.93: 600, 0.95: 673, 0.96: 775, 0.97: 800, 0.98: 1008, 0.985: 1113, 0.99: 1362, 0.993: 1600,
    0.996: 2001, 0.998: 2472, 0.999: 3008, 0.9995: 3276, 0.9999: 4096, 1: 4288,
}
_COMMON_SHORT_SIDE = {  # Shares of those images: mostly 4:3, then 3:2 in several roundings.
    375: 0.482, 333: 0.090, 500: 0.035, 334: 0.031, 400: 0.023, 332: 0.010,
}
_OTHER_SHORT_SIDE = {
    0: 183, 0.01: 275, 0.05: 325, 0.1: 335, 0.25: 357, 0.5: 388, 0.75: 423, 0.9: 468, 0.95: 486, 1: 499,
}
_WORDS = {
    0: 4, 0.001: 24, 0.01: 41, 0.05: 62, 0.1: 89, 0.25: 126, 0.5: 173, 0.75: 277, 0.9: 446, 0.95: 579,
    0.98: 746, 0.99: 869, 0.999: 998, 1: 1366,
}
_PARAGRAPH_TOKENS = {
    0: 1, 0.01: 2, 0.025: 2, 0.05: 5, 0.1: 11, 0.15: 24, 0.25: 52, 0.375: 80, 0.5: 103, 0.625: 127, 0.75: 157,
    0.9: 212, 0.95: 247, 0.98: 292, 0.99: 328, 0.999: 402, 1: 481,
}
# fmt: on
_PORTRAIT_SHARE = 0.275


def imagenet(rng: np.random.Generator, count: int) -> np.ndarray:
    """Heights and widths in pixels, at full scale."""
    long = _draw(rng, _LONG_SIDE, count)
    shares = list(_COMMON_SHORT_SIDE.values())
    short = rng.choice([*_COMMON_SHORT_SIDE, 0], size=count, p=[*shares, 1 - sum(shares)])
    short = np.where(short > 0, short, _draw(rng, _OTHER_SHORT_SIDE, count))
    # Smaller and larger images take their aspect ratio from the same distribution, but the largest
    # are narrower: 0.72 on average, against 0.76.
    aspect = short / 500 * np.where(long > 1000, 0.72 / 0.76, 1)
    landscape = np.stack([np.rint(aspect * long).astype(int), long], axis=1)
    return np.where(rng.random((count, 1)) < _PORTRAIT_SHARE, landscape[:, ::-1], landscape)


def imdb(rng: np.random.Generator, count: int) -> np.ndarray:
    """Lengths in words."""
    return _draw(rng, _WORDS, count)[:, None]


def sentences(rng: np.random.Generator, count: int) -> np.ndarray:
    """Lengths in tokens: log-normal, from 4 to 128, with a median of 15 and a mean of 17."""
    return np.clip(np.rint(rng.lognormal(2.7, 0.5, (count, 1))), 4, 128).astype(int)


def wikitext(rng: np.random.Generator, count: int) -> np.ndarray:
    """Lengths of paragraphs, in tokens."""
    return _draw(rng, _PARAGRAPH_TOKENS, count)[:, None]


def molecules(rng: np.random.Generator, count: int) -> np.ndarray:
    """Nodes and directed edges: four in five like NCI1's compounds, the rest like PROTEINS' graphs."""
    protein = rng.random(count) < 0.2
    nodes = np.clip(np.rint(rng.lognormal(3.3, np.where(protein, 0.84, 0.41))), 3, 620)
    degree = rng.normal(np.where(protein, 3.73, 2.16), np.where(protein, 0.42, 0.11))
    return np.stack([nodes, 2 * np.rint(nodes * degree / 2)], axis=1).astype(int)


def tiny(rng: np.random.Generator, count: int) -> np.ndarray:
    """Rows, from 1 to 32."""
    return rng.integers(1, 33, size=(count, 1))


def matrices(rng: np.random.Generator, count: int) -> np.ndarray:
    """Rows and columns, multiples of 8 from 16 to 256, with small ones the more common."""
    return np.sort(8 * np.rint(2 ** rng.uniform(1, 5, size=(count, 2))).astype(int), axis=1)


def _draw(rng: np.random.Generator, quantiles: dict[float, int], count: int) -> np.ndarray:
    logs = np.interp(rng.random(count), list(quantiles), np.log(list(quantiles.values())))
    return np.rint(np.exp(logs)).astype(int)
