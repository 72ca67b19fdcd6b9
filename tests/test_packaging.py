import ast
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel installed in it. The wheel is built from the source distribution."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "-t", folder / "site", wheel)
    return folder / "site"


def test_the_wheel_holds_every_shipped_file_inside_the_package(site):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "launcher"}
    shipped = [path for name in ("conf", "recipes", "slurm") for path in (ROOT / name).rglob("*.*")]
    assert shipped
    for path in shipped:
        assert (site / "launcher" / path.relative_to(ROOT)).is_file()


def test_the_installed_command_plans_from_another_folder_with_its_own_files(site, tmp_path):
    # Only the installed copy has this recipe, so the checkout cannot stand in for it.
    (site / "launcher/recipes/installed.yaml").write_text("precision: bf16\nhardware: cpu\ncluster.gpus_per_node: 2\n")
    env = os.environ | {"PYTHONPATH": str(site)}
    plan = json.loads(run(site / "bin/halfstep", "plan", "recipe=installed", "--json", cwd=tmp_path, env=env))
    assert (plan["precision"], plan["world_size"], plan["fits"]) == ("bf16", 2, True)


def test_every_imported_library_is_declared():
    imported = set()
    for path in (ROOT / "launcher").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.split(".")[0])
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"] + extras}
    providers = packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"launcher"}
    assert not [name for name in libraries if not declared & set(map(canonicalize_name, providers.get(name, [])))]


def test_the_constraints_pin_every_dependency_within_its_range():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if line[:1].isalnum())
    assert not [version for version in pins.values() if "+" in version]  # a local build is on no index
    for line in PROJECT["dependencies"] + [
        line for lines in PROJECT["optional-dependencies"].values() for line in lines
    ]:
        requirement = Requirement(line)
        if requirement.name != PROJECT["name"]:
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier
