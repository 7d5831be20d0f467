"""The sizes of HGNetv2 that D-FINE is published on. This needs no TensorFlow."""

from typing import NamedTuple

_ByStage = tuple[int, int, int, int]


class HgnetSize(NamedTuple):
    stem: tuple[int, int]  # its channels within, and at its end
    inner: _ByStage
    outputs: _ByStage
    blocks: _ByStage
    layers: int  # in a block
    has_affine: bool  # a learned scale and shift after each activation


HGNETS = {
    "hgnet_v2_b0": HgnetSize(
        (16, 16), (16, 32, 64, 128), (64, 256, 512, 1024), (1, 1, 2, 1), 3, True
    ),
    "hgnet_v2_b2": HgnetSize(
        (24, 32), (32, 64, 128, 256), (96, 384, 768, 1536), (1, 1, 3, 1), 4, True
    ),
    "hgnet_v2_b4": HgnetSize(
        (32, 48), (48, 96, 192, 384), (128, 512, 1024, 2048), (1, 1, 3, 1), 6, False
    ),
    "hgnet_v2_b5": HgnetSize(
        (32, 64), (64, 128, 256, 512), (128, 512, 1024, 2048), (1, 2, 5, 2), 6, False
    ),
}
