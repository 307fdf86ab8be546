"""The sizes that follow from a run's description."""

import math
from functools import cached_property

import numpy as np

from eftdist.parallel.codec import BLOCK
from eftdist.parallel.ownership import length
from eftdist.rounds.messages import message_bytes
from eftdist.rounds.net.protocol import Run
from eftdist.rounds.schedule import Rotation, cut_into_fragments

BLOCK_BYTES = BLOCK * 4  # in float32
# The coordinator works on this many blocks at a time. More would fall out of a core's cache, and with fewer, its
# threads would spend their time passing the GIL.
CHUNK_BLOCKS = 2048


class Geometry:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.fragments = cut_into_fragments(run.blocks, run.fragments)
        self.rotation = Rotation.of(len(self.fragments), run.cycle)
        self.width = max(map(length, self.fragments))  # of every message, in blocks
        self.message_bytes = message_bytes(self.width)
        self.parameters = run.blocks * BLOCK  # with their padding
        self.has_momentum = run.outer_beta > 0

    def weight_bytes(self, index: int) -> int:
        return length(self.fragments[index]) * BLOCK_BYTES

    def fragment_bytes(self, index: int) -> int:
        """A fragment's file holds its blocks of s and then, if the run has outer momentum, those of v."""
        return self.weight_bytes(index) * (1 + self.has_momentum)

    @property
    def state_bytes(self) -> int:
        return sum(map(self.fragment_bytes, range(len(self.fragments))))

    @cached_property
    def _real(self) -> np.ndarray:
        real = np.full(self._run.blocks, BLOCK, np.uint8)
        for parameter in self._run.parameters:
            whole_blocks, rest = divmod(math.prod(parameter.shape), BLOCK)
            if rest:
                real[parameter.first_block + whole_blocks] = rest
        return real

    def real(self, index: int) -> np.ndarray:
        """Returns how many elements of each of a fragment's blocks are not padding."""
        return self._real[self.fragments[index]]

    def chunks(self, index: int) -> list[slice]:
        blocks = length(self.fragments[index])
        return [slice(start, min(start + CHUNK_BLOCKS, blocks)) for start in range(0, blocks, CHUNK_BLOCKS)]
