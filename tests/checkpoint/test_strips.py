"""Matrices that tensor groups cut by columns."""

from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.checkpoint import catalog
from launcher.checkpoint.reader import CheckpointReader
from launcher.checkpoint.slices import Slice
from launcher.checkpoint.writer import CheckpointWriter

MATRIX = torch.arange(60.0).view(5, 12)
LAYOUTS = st.tuples(st.sampled_from([1, 2, 3, 4, 12]), st.lists(st.floats(0, 1), max_size=2))


def slices(strips, shares):
    """Each rank's: every strip is flattened, and cut at these shares of its length."""
    size = MATRIX.numel() // strips
    cuts = [0, *sorted(round(share * size) for share in shares), size]
    return [
        Slice("weight", (5, 12), index * size + start, {"master": strip.flatten()[start:stop].clone()}, strips)
        for index, strip in enumerate(MATRIX.chunk(strips, 1))
        for start, stop in pairwise(cuts)
    ]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(written=LAYOUTS, wanted=LAYOUTS)
def test_any_strips_are_read_back_as_any_others(tmp_path_factory, written, wanted):
    run, pieces = tmp_path_factory.mktemp("run"), slices(*written)
    writers = [CheckpointWriter(run / "checkpoints", rank, len(pieces)) for rank in range(len(pieces))]
    for writer, piece in zip(writers, pieces, strict=True):
        writer.save(1, [piece], {})
    for writer in writers:
        writer.wait()
    reader = CheckpointReader(catalog.find_checkpoint(str(run)))
    assert torch.equal(reader.tensor("weight"), MATRIX)
    for piece in slices(*wanted):
        expected = piece.tensors["master"].clone()
        assert torch.equal(piece.take(MATRIX), expected)
        piece.tensors["master"].fill_(-1)
        reader.fill([piece], ["master"])
        assert torch.equal(piece.tensors["master"], expected)
