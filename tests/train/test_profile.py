import gzip
import json

import pytest

from launcher.errors import Refusal
from tests.support.runs import new_run, train


def test_the_chosen_steps_and_ranks_are_traced(tmp_path):
    folder = new_run(tmp_path, "profile.steps=[2,4]", "profile.ranks=[1]")
    assert len(train(folder)) == 4
    paths = sorted(folder.profile_path.iterdir())
    assert [path.name for path in paths] == [f"step-0000000{step}-rank-1.json.gz" for step in (2, 4)]
    names = [event["name"] for event in json.loads(gzip.decompress(paths[0].read_bytes()))["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") >= 1 and "aten::mm" in names


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["profile.steps=[5]"], "ends at step 4"),
        (["profile.steps=[1]", "profile.ranks=[2]"], "ranks are 0 to 1"),
        (["profile.ranks=[1]"], "without steps to trace"),
    ],
)
def test_a_trace_that_would_never_be_written_is_refused(tmp_path, settings, words):
    with pytest.raises(Refusal, match=words):
        new_run(tmp_path, *settings)
