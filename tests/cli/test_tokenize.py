import os
import shlex
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from launcher.data.writer import TokenWriter


@pytest.fixture(autouse=True)
def records(halfstep):
    Path("my é.jsonl").write_text('{"body": "some words"}\n' * 500)


def test_train_takes_what_tokenize_prints(halfstep, launched):
    result = halfstep("tokenize", "my é.jsonl", "--text-field", "body", "--out", "new folder/web.v2")
    assert result.status == 0 and "tokens 5,500, documents 500" in result.out
    overrides = shlex.split(result.out.partition("To train on it:")[2])
    assert halfstep("train", *overrides).status == 0
    assert launched[0].read_provenance()["corpus"]["prefix"] == str(Path("new folder/web.v2").absolute())
    again = halfstep("tokenize", "my é.jsonl", "--out", "new folder/web.v2.bin")
    assert "new folder/web.v2.bin exists already" in again.refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("*.jsonl --out out", "line 1: the record has no field 'text'; its fields are ['body']. Set --text-field"),
        (
            "*.jsonl --out out --text-field body --prompt-field q",
            "no field 'q'; its fields are ['body']. Set --prompt-",
        ),
        ("missing --out out", "error: no files at"),
        ("*.jsonl --out .", "--out: . is a folder"),
        ("*.jsonl --out empty.txt/out", "--out: cannot write"),
        ("*.jsonl --out out --tokenizer .", "--tokenizer: "),
        ("empty.txt --out out", "There is no text in empty.txt"),
        ("empty.txt --out out --text-field body", "--text-field does nothing"),
    ],
)
def test_bad_input_is_refused_in_the_commands_own_words(halfstep, arguments, message):
    Path("empty.txt").touch()
    assert message in halfstep("tokenize", *arguments.split()).refusal
    assert {path.name for path in Path().glob("out*")} <= {"out.lock"}


def test_a_second_writer_is_refused(halfstep):
    with FileLock("out.lock"):
        assert "another command is writing" in halfstep("tokenize", "*.jsonl", "--out", "out").refusal


def test_sigterm_ends_it_with_status_1_and_the_same_command_goes_on(halfstep, monkeypatch):
    command, add = ("tokenize", "*.jsonl", "--text-field", "body", "--out", "out"), TokenWriter.add
    with monkeypatch.context() as patch:
        patch.setattr(TokenWriter, "add", lambda *args: (add(*args), os.kill(os.getpid(), signal.SIGTERM)))
        result = halfstep(*command)
    assert result.status == 1 and "Interrupted" in result.err and not Path("out.bin").exists()
    result = halfstep(*command)
    assert "Going on after 5,500 tokens" in result.err and "tokens 5,500, documents 500" in result.out
