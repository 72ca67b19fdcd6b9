"""Documents to tokens in bounded memory, with the same result as tokenising each document whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from launcher.data.sources import Document
from launcher.data.tokenfile import TokenWriter
from launcher.data.tokenizer import Tokenizer

PIECE_CHARS = 1 << 15
_BATCH_CHARS = 1 << 20
_BATCH_PIECES = 4096
_CONTEXT_CHARS = 128
_TRIES = 32
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=\w)(?=\W)")


class _Piece(NamedTuple):
    text: str
    skip: int
    """Leading tokens that are only context: the piece before has written them."""
    last: bool


def write_documents(documents: Iterable[Document], tokenizer: Tokenizer, writer: TokenWriter) -> None:
    """Tokenise the documents in order, with the end token after each. Empty ones are left out."""
    end = np.array([tokenizer.end_id])
    for batch in _batches(piece for document in documents for piece in _pieces(document, tokenizer)):
        for piece, ids in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
            writer.add(ids[piece.skip :])
            if piece.last:
                writer.add(end)
                writer.end_document()


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= _BATCH_CHARS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    yield batch


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Cut a long document up. A piece starts with the end of the one before, since many tokenizers treat the
    start of a text specially, adding a space there for one."""
    text, skip = "", 0
    for block in document:
        text += block
        start = 0
        while len(text) - start > 2 * PIECE_CHARS:
            cut, context, next_skip = _find_cut(text, start + PIECE_CHARS, tokenizer)
            yield _Piece(text[start:cut], skip, last=False)
            start, skip = cut - context, next_skip
        text = text[start:]
    if text:
        yield _Piece(text, skip, last=True)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int, int]:
    """A place from `start` on that no token spans, and the characters and tokens of context before it.

    Tokenizers differ in what they join, so each place is tried: what follows must not change the tokens before it.
    """
    word_ends = (match.start() for match in _WORD_END.finditer(text, start, start + PIECE_CHARS - _CONTEXT_CHARS))
    for cut in chain(islice(word_ends, _TRIES), range(start, start + _TRIES)):
        first = cut - _CONTEXT_CHARS
        before, across = tokenizer.encode([text[first:cut], text[first : cut + _CONTEXT_CHARS]])
        if len(before) and np.array_equal(before, across[: len(before)]):
            return cut, _CONTEXT_CHARS, len(before)
    return start, 0, 0  # one endless word: no text is lost, but the tokens at the cut may differ
