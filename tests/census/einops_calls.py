"""einops."""

from einops import einsum, pack, rearrange, reduce, repeat, unpack

from tests.census.entry import IMAGE, MATRIX, OTHER_TOKENS, TOKENS, VECTOR, call, normal

EVEN_IMAGE = normal("4, 2 * n, 2 * m")


def pack_and_unpack(x, y):
    packed, shapes = pack([x, y], "* d")
    return unpack(packed - packed.mean(axis=0), shapes, "* d")


CALLS = {
    "rearrange transpose": call(lambda x: rearrange(x, "c h w -> h w c"), IMAGE),
    "rearrange flatten": call(lambda x: rearrange(x, "c h w -> (h w) c"), IMAGE),
    "rearrange split heads": call(lambda x: rearrange(x, "n (h d) -> h n d", h=2), TOKENS),
    "rearrange merge heads": call(lambda x: rearrange(x, "h n d -> n (h d)"), normal("2, n, 4")),
    "rearrange patches": call(lambda x: rearrange(x, "c (h p) (w q) -> (h w) (p q c)", p=2, q=2), EVEN_IMAGE),
    "rearrange pixel shuffle": call(lambda x: rearrange(x, "(p q) h w -> (h p) (w q)", p=2), IMAGE),
    "rearrange list": call(lambda x, y: rearrange([x, y], "k h w -> h (k w)"), MATRIX, MATRIX),
    "reduce mean": call(lambda x: reduce(x, "c h w -> c", "mean"), IMAGE),
    "reduce sum": call(lambda x: reduce(x, "c h w -> c () w", "sum"), IMAGE),
    "reduce min": call(lambda x: reduce(x, "n d -> d", "min"), TOKENS),
    "reduce max pool": call(lambda x: reduce(x, "c (h 2) (w 2) -> c h w", "max"), EVEN_IMAGE),
    "repeat new axis": call(lambda x: repeat(x, "h w -> h w c", c=3), MATRIX),
    "repeat upsample": call(lambda x: repeat(x, "c h w -> c (h 2) (w 2)"), IMAGE),
    "repeat tile": call(lambda x: repeat(x, "n d -> (k n) d", k=3), TOKENS),
    "repeat by a size": call(lambda x, y: repeat(x, "n -> n m", m=y.shape[0]), VECTOR, OTHER_TOKENS),
    "einsum scores": call(lambda x, y: einsum(x, y, "i d, j d -> i j"), TOKENS, OTHER_TOKENS),
    "einsum values": call(lambda a, v: einsum(a, v, "i j, j d -> i d"), MATRIX, OTHER_TOKENS),
    "einsum gram": call(lambda x: einsum(x, x, "a h w, b h w -> a b"), IMAGE),
    "pack sequences": call(lambda x, y: pack([x, y], "* d")[0], TOKENS, OTHER_TOKENS),
    "pack class token": call(lambda token, x: pack([token, x], "* d")[0], normal("8"), normal("n, m, 8")),
    "pack and unpack": call(pack_and_unpack, TOKENS, OTHER_TOKENS),
}

ENTRIES = {f"einops.{name}": entry for name, entry in CALLS.items()}
