import pytest
import torch


@pytest.fixture
def uncompiled():
    """The fast path's arithmetic, without the seconds that compiling takes."""
    with torch.compiler.set_stance("force_eager"):
        yield
