"""How long a token file of a trillion tokens takes to start, against one of a hundred million.

    python benchmarks/corpus_start.py [FOLDER]

Both are sparse files without a sidecar, in documents of 1,000 tokens, so no disk's speed is in the result. A start is
the launcher's checks and summary, then a rank's first batch, with masking across documents.
"""

import os
import struct
import sys
import tempfile
import time
from pathlib import Path

from launcher.config.schema import DataConfig
from launcher.data.blend import Blend
from launcher.data.corpora import prepare_corpora
from launcher.data.summary import describe_data
from launcher.data.tokenfile import HEADER, MAGIC

LENGTH, VOCAB = 1000, 50257


def write_sparse(prefix, documents):
    """Only the header and the last entry of each table are real."""
    with Path(prefix + ".idx").open("wb") as index:
        index.write(HEADER.pack(MAGIC, 1, 8, documents, documents + 1))
        for end, form, last in ((4, "<i", LENGTH), (12, "<q", (documents - 1) * LENGTH * 2), (20, "<q", documents - 1)):
            index.seek(HEADER.size + end * documents - struct.calcsize(form))
            index.write(struct.pack(form, last))
        index.write(struct.pack("<q", documents))
    Path(prefix + ".bin").touch()
    os.truncate(prefix + ".bin", 2 * documents * LENGTH)


def start_s(prefix):
    data, started = DataConfig(path=prefix, tokenizer="bytes", seq_len=2048, mask_documents=True), time.perf_counter()
    corpora = prepare_corpora(data, VOCAB)
    describe_data(corpora, data, 0, VOCAB, 10**9)
    Blend(corpora, data, 0, VOCAB).train(range(16))
    return time.perf_counter() - started


def main(parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        small, huge = f"{folder}/small", f"{folder}/huge"
        write_sparse(small, 10**5)
        write_sparse(huge, 10**9)
        times = [(start_s(small), start_s(huge)) for _ in range(5)]
    for label, (small_s, huge_s) in (("first", times[0]), ("best of 5", map(min, zip(*times, strict=True)))):
        print(f"{label}: {small_s:.2f} s for 1e8 tokens, {huge_s:.2f} s for 1e12, ratio {huge_s / small_s:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
