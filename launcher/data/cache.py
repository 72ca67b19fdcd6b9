"""Tokenising once: token files kept under a key made of everything that they depend on."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from launcher.config.schema import DataConfig
from launcher.data.encode import write_documents
from launcher.data.progress import tokenising_progress
from launcher.data.sources import builtin_documents, find_files, is_json_lines, read_documents
from launcher.data.tokenfile import FORMAT_VERSION, TokenWriter, open_token_file, read_sidecar, write_token_file
from launcher.data.tokenizer import Tokenizer
from launcher.errors import Refusal

_READING_VERSION = 1  # raise it whenever the same sources would give other tokens


def cache_folder(data: DataConfig) -> Path:
    return (Path(data.cache_dir) if data.cache_dir else user_cache_path("halfstep")).resolve()


def uncached_files(data: DataConfig, tokenizer: Tokenizer) -> list[Path]:
    """The files that `cached_tokens` would have to tokenise."""
    files = _source_files(data)
    sources = [[_stamp(file) for file in files], data.text_field]
    return [] if _is_whole(_prefix(cache_folder(data), sources, tokenizer)) else files


def cached_tokens(data: DataConfig, tokenizer: Tokenizer) -> str:
    """The prefix of the token file for `data`, which is made now if the cache lacks it."""
    folder, files = cache_folder(data), _source_files(data)
    if not files:
        texts = builtin_documents()
        return _ensure(folder, texts, tokenizer, lambda out: write_documents(([t] for t in texts), tokenizer, out))

    stamps = [_stamp(file) for file in files]

    def write(writer: TokenWriter) -> None:
        _let_clock_tick(files)
        with tokenising_progress(sum(file.stat().st_size for file in files)) as advance:
            documents = (document for file in files for document in read_documents(file, data.text_field, advance))
            write_documents(documents, tokenizer, writer)
        for file, stamp in zip(files, stamps, strict=True):
            if _stamp(file) != stamp:
                raise Refusal(f"data.path: {file} changed while it was being read. Start again once it is complete.")

    return _ensure(folder, [stamps, data.text_field], tokenizer, write)


def _source_files(data: DataConfig) -> list[Path]:
    files = find_files(data.path, cache_folder(data)) if data.path else []
    if data.text_field != DataConfig.text_field and not any(map(is_json_lines, files)):
        raise Refusal(
            f"data.text_field does nothing, since {data.path or 'the built-in text'} is read as plain text. "
            "Remove it, or give JSON Lines files the ending .jsonl."
        )
    return files


def _prefix(folder: Path, sources: object, tokenizer: Tokenizer) -> str:
    key = [FORMAT_VERSION, _READING_VERSION, sources, tokenizer.fingerprint, tokenizer.definition()]
    return str(folder / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32])


def _ensure(folder: Path, sources: object, tokenizer: Tokenizer, write: Callable[[TokenWriter], None]) -> str:
    prefix = _prefix(folder, sources, tokenizer)
    if _is_whole(prefix):  # before the lock, so that a read-only cache serves too
        return prefix
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(prefix):
            if not _is_whole(prefix):
                with write_token_file(prefix, tokenizer) as writer:
                    write(writer)
    except OSError as error:
        raise Refusal(
            f"data.cache_dir: cannot write the token file in {folder} ({error.strerror}). "
            "Set data.cache_dir to a writable folder with room."
        ) from error
    return prefix


def _is_whole(prefix: str) -> bool:
    try:
        return read_sidecar(open_token_file(prefix)) is not None
    except Refusal:
        return False


@contextmanager
def _lock(prefix: str) -> Iterator[None]:
    lock = FileLock(prefix + ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another launch that is tokenising the same data into {prefix}.bin", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _stamp(file: Path) -> tuple[str, str, int, int, int]:
    """Changes whenever the file does. ctime catches the tools that put mtime back, such as `cp -p`."""
    try:
        status = file.stat()
    except OSError as error:
        raise Refusal(f"data.path: {file} is gone ({error.strerror}). Start again once it is back.") from error
    return str(file.resolve()), file.suffix, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _let_clock_tick(files: list[Path]) -> None:
    """Two writes in one tick of the file system's clock leave the same stamp, so a fresh file is read after it."""
    newest_ns = max(file.stat().st_ctime_ns for file in files)
    tick_s = 1.0 if newest_ns % 10**9 == 0 else 0.02
    age_s = (time.time_ns() - newest_ns) / 1e9
    time.sleep(min(tick_s, max(0.0, tick_s - age_s)))
