"""Which of an axis's channels, and of its groups of scales, each tensor shard holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmoe._weights.formats import GROUP_STEP, WIDTH_STEP, ceil_div


class Extent(NamedTuple):
    """The whole of an axis that is cut. `group_size` is None unless groups lie along it."""

    size: int
    group_size: int | None

    def place(self, count: int) -> NDArray[np.int64]:
        """[count, width]: each shard's channels. One that would cut a run is widened to keep it."""
        share = width = self.size // count
        starts = np.arange(count) * share
        if share % min(self.group_size or WIDTH_STEP, GROUP_STEP):
            width = ceil_div(int(max(starts % GROUP_STEP)) + share, GROUP_STEP) * GROUP_STEP
            starts -= starts % GROUP_STEP
        return starts[:, None] + np.arange(width)

    def list_channels(self, count: int) -> NDArray[np.int64]:
        """As `place`, with -1 for the idle channels that widen a shard."""
        places = self.place(count)
        return np.where(places // (self.size // count) == np.arange(count)[:, None], places, -1)

    def list_groups(self, count: int, smaller: int) -> NDArray[np.int64]:
        """For each shard's groups of `smaller` channels, the groups that they lie in."""
        assert self.group_size
        return np.minimum(self.place(count)[:, ::smaller], self.size - 1) // self.group_size
