"""A user's script on a real Slurm."""

import re
import shutil
from pathlib import Path

import pytest

from launcher.launch import batch
from launcher.run_folder import RunFolder
from tests.script.conftest import pretrained  # noqa: F401
from tests.script.support import EXAMPLES, check_in_force
from tests.slurm.support import ON_SLURM, story

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/scripts.md").read_text()
WARNED_AT_STEP_2 = """
import os, subprocess, time
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from launcher.script import stop_requested

class Warn(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2 and args.process_index == 1:
            subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
        while state.global_step == 2 and not os.path.exists("run/PAUSE"):
            time.sleep(0.05)

{callback}
trainer.add_callback(Warn)
trainer.add_callback(StopOnRequest)
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.out))
"""


def test_a_trainer_on_two_nodes_saves_ahead_of_the_limit_and_goes_on(slurm, halfstep, tmp_path, pretrained):  # noqa: F811
    callback = re.search(r"```python\n(class StopOnRequest.*?)```", PAGE, re.DOTALL)[1]
    source = (EXAMPLES / "with_trainer.py").read_text()
    Path("mine.py").write_text(source.replace("trainer.train()", WARNED_AT_STEP_2.format(callback=callback)))
    shutil.copy(EXAMPLES / "common.py", ".")
    overrides = [*ON_SLURM, "cluster.nodes=2", "precision=bf16", "parallel.zero=2", "run.dir=run", "--json"]
    job = halfstep("launch", "mine.py", *overrides, "--", "--model", pretrained, "--out", ".").json["job_id"]
    folder = RunFolder("run")
    assert slurm.await_end(job) == "COMPLETED", folder.worker_log_path.read_text()
    assert story(folder) == ["allocate", "requeue", "allocate", "finish"]
    assert Path("checkpoint-2").is_dir() and halfstep("status", "run", "--json").json["step"] == 4
    check_in_force(tmp_path, pretrained, "bf16", 2)


def test_a_script_that_never_asks_is_not_run_twice(slurm, halfstep, monkeypatch, capfd):
    Path("mine.py").touch()
    job = halfstep("launch", "mine.py", *ON_SLURM, "cluster.partition=closed", "run.dir=run", "--json").json["job_id"]
    assert halfstep("stop", "run", "--json").json["state"] == "stopped"
    folder = RunFolder("run")
    for name, value in {"JOB_ID": job, "JOB_NUM_NODES": "1", "JOB_NODELIST": "node1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert batch.main("begin", "run") == 0
    folder.log_event("start", step=0)  # and then it is preempted
    assert batch.main("begin", "run") == 1 and "over its own checkpoints" in capfd.readouterr().err
