import json
import os
import socket
import subprocess
import sys

import yaml
from accelerate.commands.config.config_args import load_config_from_file

from launcher.render.accelerate import accelerate_config
from launcher.render.deepspeed import deepspeed_config
from tests.plan.planning import plan_for


def write(plan, folder):
    (folder / "deepspeed.json").write_text(json.dumps(deepspeed_config(plan)))
    (folder / "accelerate.yaml").write_text(yaml.safe_dump(accelerate_config(plan, folder / "deepspeed.json")))
    return str(folder / "accelerate.yaml")


def test_accelerate_launch_starts_the_planned_ranks_under_the_deepspeed_file(tmp_path):
    config = write(plan_for("hardware=cpu", "precision=bf16", "parallel.zero=3", "cluster.gpus_per_node=2"), tmp_path)
    script = tmp_path / "script.py"
    script.write_text("import json, os\nopen(f'rank-{os.environ[\"RANK\"]}', 'w').write(json.dumps(dict(os.environ)))")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={config}"]
    environment = {key: os.environ[key] for key in ("PATH", "HOME")}
    subprocess.run([*command, f"--main_process_port={port}", script], cwd=tmp_path, env=environment, check=True)
    for rank in range(2):
        seen = json.loads((tmp_path / f"rank-{rank}").read_text())
        assert seen["WORLD_SIZE"] == "2"
        assert seen["ACCELERATE_USE_DEEPSPEED"] == seen["ACCELERATE_DEEPSPEED_ZERO3_INIT"] == "true"
        assert seen["ACCELERATE_DEEPSPEED_CONFIG_FILE"] == str(tmp_path / "deepspeed.json")


def test_processes_are_counted_over_all_machines(tmp_path):
    parsed = load_config_from_file(write(plan_for("hardware=h100-80g", "cluster.nodes=2"), tmp_path))
    assert (parsed.num_machines, parsed.num_processes, parsed.distributed_type) == (2, 16, "DEEPSPEED")
