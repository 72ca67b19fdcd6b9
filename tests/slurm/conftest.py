import pytest

from tests.cli.conftest import halfstep  # noqa: F401
from tests.slurm.sandbox import running_slurm, why_not
from tests.slurm.support import require


@pytest.fixture(scope="session")
def can_run_slurm():
    require(why_not())


@pytest.fixture(scope="module")
def slurm(can_run_slurm):
    with running_slurm() as slurm, pytest.MonkeyPatch.context() as patch:
        slurm.serve(patch)
        yield slurm
