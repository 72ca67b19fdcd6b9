"""Token files: Megatron's PREFIX.bin and PREFIX.idx, and a sidecar for what those do not record."""

import hashlib
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import IO

import numpy as np

from launcher.data.tokenizer import Tokenizer
from launcher.errors import Refusal

FORMAT_VERSION = 1
SIDECAR = ".halfstep.json"  # not plain .json, which is often the text that the tokens came from
MAX_SEQUENCE_TOKENS = 2**31 - 1  # the index holds lengths as int32

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, id type, sequences, documents + 1
_LENGTH = struct.Struct("<i")
_POSITION = struct.Struct("<q")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16_BELOW = 65500  # Megatron's own threshold


@dataclass(frozen=True)
class Sidecar:
    """Where a token file's ids came from, and what a full read of it would show."""

    format_version: int
    tokenizer: str
    tokenizer_fingerprint: str
    vocab_size: int
    largest_id: int
    tokens: int
    documents: int
    fingerprint: str
    """SHA-256 of the .bin."""


@dataclass(frozen=True)
class TokenFile:
    """An open token file. `ids` is memory-mapped."""

    prefix: str
    ids: np.ndarray
    documents: int


class TokenWriter:
    """Appends documents to a token file, keeping nothing in memory. `write_token_file` makes one."""

    def __init__(
        self, tokenizer: Tokenizer, data: IO[bytes], index: IO[bytes], offsets: IO[bytes], boundaries: IO[bytes]
    ) -> None:
        self._tokenizer = tokenizer
        self._data, self._index, self._offsets, self._boundaries = data, index, offsets, boundaries
        self._type_code = 8 if tokenizer.vocab_size < _UINT16_BELOW else 4
        self._dtype = np.dtype(_DTYPES[self._type_code])
        self._hash = hashlib.sha256()
        self._tokens = self._indexed_tokens = self._sequences = self._documents = self._largest_id = 0
        index.seek(_HEADER.size)
        boundaries.write(_POSITION.pack(0))

    def add(self, ids: np.ndarray) -> None:
        """Add tokens to the current document."""
        self._largest_id = max(self._largest_id, int(ids.max(initial=0)))
        assert self._largest_id < self._tokenizer.vocab_size
        raw = ids.astype(self._dtype).tobytes()
        self._data.write(raw)
        self._hash.update(raw)
        self._tokens += len(ids)

    def end_document(self) -> None:
        """Close the current document. It is one sequence of the index, unless it is too long for that."""
        while length := min(self._tokens - self._indexed_tokens, MAX_SEQUENCE_TOKENS):
            self._index.write(_LENGTH.pack(length))
            self._offsets.write(_POSITION.pack(self._indexed_tokens * self._dtype.itemsize))
            self._indexed_tokens += length
            self._sequences += 1
        self._boundaries.write(_POSITION.pack(self._sequences))
        self._documents += 1

    def finish(self) -> Sidecar:
        """Complete the index."""
        assert self._indexed_tokens == self._tokens, "the last document was not ended"
        for table in (self._offsets, self._boundaries):
            table.seek(0)
            shutil.copyfileobj(table, self._index)
        self._index.seek(0)
        self._index.write(_HEADER.pack(_MAGIC, 1, self._type_code, self._sequences, self._documents + 1))
        return Sidecar(
            format_version=FORMAT_VERSION,
            tokenizer=self._tokenizer.name,
            tokenizer_fingerprint=self._tokenizer.fingerprint,
            vocab_size=self._tokenizer.vocab_size,
            largest_id=self._largest_id,
            tokens=self._tokens,
            documents=self._documents,
            fingerprint=self._hash.hexdigest(),
        )


@contextmanager
def write_token_file(prefix: str, tokenizer: Tokenizer) -> Iterator[TokenWriter]:
    """Write a token file, whole once its sidecar exists. The caller keeps other writers of `prefix` away."""
    # Fixed names, so that what a killed writer left is overwritten by the next.
    partial = {suffix: Path(f"{prefix}{suffix}.partial") for suffix in (".bin", ".idx", SIDECAR)}
    try:
        with ExitStack() as stack:
            data, index, sidecar = (stack.enter_context(path.open("wb")) for path in partial.values())
            offsets, boundaries = (
                stack.enter_context(tempfile.TemporaryFile(dir=Path(prefix).parent)) for _ in range(2)
            )
            writer = TokenWriter(tokenizer, data, index, offsets, boundaries)
            yield writer
            sidecar.write(json.dumps(asdict(writer.finish()), indent=2).encode() + b"\n")
            for stream in (data, index, sidecar):
                stream.flush()
                os.fsync(stream.fileno())
        Path(prefix + SIDECAR).unlink(missing_ok=True)
        for suffix, path in partial.items():
            path.replace(prefix + suffix)
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)


def token_file_prefix(path: str) -> str | None:
    """The absolute prefix if `path` names a token file by its .bin, its .idx or its prefix."""
    named = Path(path).absolute()
    if named.is_file():
        return str(named.with_suffix("")) if named.suffix in (".bin", ".idx") else None
    if not named.exists() and any(Path(f"{named}{suffix}").is_file() for suffix in (".bin", ".idx")):
        return str(named)
    return None


def open_token_file(prefix: str) -> TokenFile:
    """Map a token file, after checking that its two halves agree. Takes the same time at any size."""
    data = Path(prefix + ".bin")
    try:
        dtype, size, documents = _read_index(Path(prefix + ".idx"))
        if data.stat().st_size != size or size % dtype.itemsize:
            raise Refusal(
                f"{data} has {data.stat().st_size:,} bytes, but its index describes {size:,}. "
                "Copy both files again, or tokenise again."
            )
        ids = np.memmap(data, dtype, mode="r") if size else np.empty(0, dtype)  # an empty file cannot be mapped
    except OSError as error:
        raise Refusal(
            f"Cannot read {error.filename or data} ({error.strerror}). A token file is a .bin and an .idx in "
            "Megatron's format, side by side: restore both, or point data.path at the text."
        ) from error
    return TokenFile(prefix, ids, documents)


def read_sidecar(file: TokenFile) -> Sidecar | None:
    """The file's sidecar, if it has one."""
    path = Path(file.prefix + SIDECAR)
    if not path.exists():
        return None
    remedy = "Delete it to use the tokens without it, or tokenise again."
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
        sidecar = Sidecar(*(stored[field.name] for field in fields(Sidecar))) if version == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{path} cannot be read ({type(error).__name__}: {error}). {remedy}") from error
    if sidecar is None:
        raise Refusal(f"{path} has format {version}, and this halfstep reads {FORMAT_VERSION}. Upgrade halfstep.")
    if (sidecar.tokens, sidecar.documents) != (len(file.ids), file.documents):
        raise Refusal(f"{path} describes another token file: its counts differ from the index's. {remedy}")
    return sidecar


def _read_index(path: Path) -> tuple[np.dtype, int, int]:
    """The id type, the size that the .bin must have, and the number of documents."""
    with path.open("rb") as index:
        header = index.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
        magic, version, type_code, sequences, boundaries = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1) or type_code not in _DTYPES:
            raise Refusal(f"{path} is not a Megatron index (version 1) of integer ids. Point data.path at the text.")
        offsets_at = _HEADER.size + sequences * _LENGTH.size
        if path.stat().st_size < offsets_at + (sequences + boundaries) * _POSITION.size:
            raise Refusal(f"{path} is cut short. Copy it again, or tokenise again.")
        dtype = np.dtype(_DTYPES[type_code])
        if sequences == 0:
            return dtype, 0, 0
        index.seek(offsets_at - _LENGTH.size)
        (last_length,) = _LENGTH.unpack(index.read(_LENGTH.size))
        index.seek(offsets_at + (sequences - 1) * _POSITION.size)
        (last_offset,) = _POSITION.unpack(index.read(_POSITION.size))
    return dtype, last_offset + last_length * dtype.itemsize, boundaries - 1
