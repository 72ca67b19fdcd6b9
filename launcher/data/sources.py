"""Finding the files of a corpus and reading their documents."""

import glob
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from launcher.errors import Refusal, nearest

Document = Iterable[str]
"""A document's text in consecutive blocks, so that a huge one is never in memory whole."""

BLOCK_CHARS = 1 << 16
_SNIFF_BYTES = 4096
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_UNSUPPORTED = (
    ("a compressed file or archive", "Unpack it", ".gz .zst .zstd .bz2 .xz .lz4 .zip .tar .tgz .7z .rar"),
    ("a table", "Convert it to JSON Lines", ".parquet .arrow .feather .csv .tsv .xls .xlsx"),
    ("part of a token file", "Give data.path the one token file alone", ".bin .idx"),
    ("not plain text", "Convert it to text", ".pdf .doc .docx .rtf .epub .npy .npz .pt .pkl .safetensors .png .jpg"),
)


def builtin_documents() -> list[str]:
    """The language reference that ships with Python, a topic a document."""
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def find_files(path: str, cache: Path) -> list[Path]:
    """The files that a file name, folder or glob stands for, in a stable order. Our own `cache` is not data."""
    named = Path(path)
    try:
        # Path.glob takes no absolute pattern, and matches hidden files.
        matches = [named] if named.exists() else map(Path, glob.glob(str(named), recursive=True))  # noqa: PTH207
        files = sorted({file for match in matches for file in _walk(match.absolute(), cache)})
        for file in files:
            _check_supported(file)
    except OSError as error:
        raise _unreadable(error.filename, error) from error
    if not files:
        raise Refusal(f"data.path: no files at {named.absolute()}. {_suggestion(named)}")
    return files


def is_json_lines(file: Path) -> bool:
    return file.suffix.lower() in _JSON_LINES


def read_documents(file: Path, text_field: str, on_bytes: Callable[[int], None]) -> Iterator[Document]:
    """The documents of one file. `on_bytes` hears how much more of it has been read."""
    if not is_json_lines(file):
        yield (text for _, text in _read(file, lambda stream: stream.read(BLOCK_CHARS), on_bytes))
        return
    for number, line in _read(file, lambda stream: stream.readline(), on_bytes):
        if line.strip():
            yield [_record_text(line, text_field, f"{file}, line {number}")]


def _walk(path: Path, cache: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() != cache:
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _walk(child, cache)


def _suggestion(missing: Path) -> str:
    siblings = [sibling.name for sibling in missing.parent.glob("*")]
    if not missing.exists() and (close := nearest(missing.name, siblings)):
        return f"Name a file, folder or glob; the nearest name there is {close[0]}."
    return "Name a text or JSON Lines file, a folder of them, or a glob."


def _check_supported(file: Path) -> None:
    def refusal(what: str, remedy: str) -> Refusal:
        return Refusal(f"data.path: {file} is {what}. {remedy}, or leave it out with a glob such as 'FOLDER/*.txt'.")

    for what, remedy, suffixes in _UNSUPPORTED:
        if file.suffix.lower() in suffixes.split():
            raise refusal(what, remedy)
    if not file.is_file():
        raise refusal("a broken link, a pipe or a device", "Put a regular file in its place")
    with file.open("rb") as stream:
        if b"\0" in stream.read(_SNIFF_BYTES):
            raise refusal("binary or UTF-16 (it holds NUL bytes)", "Save it as UTF-8 text")


def _read(file: Path, take: Callable[[TextIO], str], on_bytes: Callable[[int], None]) -> Iterator[tuple[int, str]]:
    """The file's text as `take` cuts it, each part with the number of its first line."""
    number = 1
    try:
        # Bad bytes come through as surrogates, which fail to encode below, where their line is known.
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            while text := take(stream):
                on_bytes(len(text.encode()))
                yield number, text
                number += text.count("\n")
    except UnicodeEncodeError as error:
        number += text.count("\n", 0, error.start)
        byte = ord(text[error.start]) & 0xFF
        raise Refusal(f"{file}, line {number}: byte {byte:#x} is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise _unreadable(file, error) from error


def _record_text(line: str, field: str, place: str) -> str:
    shape = f'Each line must be one object, such as {{"{field}": "..."}}.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise Refusal(f"{place}: not a JSON record ({cause}). {shape}") from error
    if not isinstance(record, dict):
        raise Refusal(f"{place}: the record is not a JSON object. {shape}")
    if field not in record:
        raise Refusal(
            f"{place}: the record has no field {field!r}; its fields are {list(record)[:10]}. "
            "Set data.text_field, or mend the record."
        )
    text = record[field]
    if not isinstance(text, str):
        raise Refusal(
            f"{place}: {field!r} is {json.dumps(text)[:40]}, not a string. Set data.text_field, or mend the record."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Refusal(f"{place}: {text[error.start]!a} is half of a surrogate pair. Mend the record.") from error
    return text


def _unreadable(file: str | Path, error: OSError) -> Refusal:
    return Refusal(f"data.path: cannot read {file} ({error.strerror}). Make it readable, or leave it out.")
