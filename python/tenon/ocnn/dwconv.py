"""A replacement for the ``dwconv`` package that OctFormer uses: ``from tenon.ocnn import dwconv``."""

from collections.abc import Sequence

from tenon.ocnn import conv


class OctreeDWConv(conv.OctreeDWConv):
    """Unlike ocnn's, its constructor has no stride."""

    def __init__(
        self, channels: int, kernel_size: Sequence[int] = (3,), nempty: bool = False, use_bias: bool = False
    ) -> None:
        super().__init__(channels, kernel_size, 1, nempty, use_bias)
