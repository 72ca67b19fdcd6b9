"""The part of a tensor that one rank holds."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Slice:
    """A run of a flattened parameter or buffer. It is empty where the rank holds none of it."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int
    tensors: dict[str, torch.Tensor]
    """Flat views of the live state, by kind: the master and Adam's moments, or the buffer."""

    @property
    def stop(self) -> int:
        return self.start + len(next(iter(self.tensors.values())))
