import json
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from launcher.config.schema import Config, RunConfig
from launcher.errors import Refusal, RunFailure
from launcher.run_folder import RunFolder


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.create()
    return folder


@pytest.mark.parametrize("name", ["1e-4", "no", "12:00:00", "${oc.env:HOME}", "a b: 'c\" $(d)", "é 世界", "null"])
def test_stored_text_comes_back_as_it_was(folder, name):
    config = replace(Config(), run=RunConfig(name=name))
    folder.write_config(config)
    folder.write_overrides([name], config)
    assert folder.read_config() == config
    assert folder.read_overrides() == ([name], config)


def test_the_lock_keeps_others_out_until_its_holder_is_killed(folder):
    hold = "import sys; from launcher.run_folder import RunFolder\nwith RunFolder(sys.argv[1]).lock(): print(); input()"
    assert not folder.in_use()
    command = [sys.executable, "-uc", hold, folder.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert folder.in_use()
        folder.request_stop()
        with pytest.raises(Refusal, match=r"in use.*halfstep resume"), folder.lock():
            pass
        assert folder.stop_requested()
        holder.kill()
    assert not folder.in_use()
    with folder.lock():
        assert not folder.stop_requested()


def test_watching_a_run_never_keeps_it_from_starting(folder):
    done = threading.Event()

    def watch():
        while not done.wait(0.001):
            folder.in_use()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for _ in range(300):
            with folder.lock():
                assert folder.in_use()
    finally:
        done.set()
        watcher.join()


def test_errors_come_back_earliest_first_and_only_faults_have_a_traceback(folder):
    folder.record_error(3, RunFailure("The disk is full."))
    folder.record_error(0, ConnectionError("reset"))
    first, second = folder.read_errors()
    assert (first.rank, first.message, first.traceback) == (3, "The disk is full.", None)
    assert (second.rank, second.traceback) == (0, "ConnectionError: reset\n")
    folder.clear_errors()
    assert folder.read_errors() == []


def test_a_later_format_is_refused(folder):
    folder.format_path.write_text(json.dumps({"format": 2}))
    with pytest.raises(Refusal, match=r"format 2.*Upgrade"):
        RunFolder(folder.path)


def test_what_is_not_a_run_is_named(folder, tmp_path):
    for path, cause in ((tmp_path / "typo", "does not exist"), (folder.path, "no run"), (tmp_path, "inside it")):
        with pytest.raises(Refusal, match=cause):
            RunFolder(path).require_run()
