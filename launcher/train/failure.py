"""How a rank ends badly: it leaves its error for the launcher, and goes without any collective."""

import os
import sys
from typing import NoReturn

from launcher.run_folder import RunFolder


def die(folder: RunFolder, rank: int, error: BaseException) -> NoReturn:
    try:
        folder.record_error(rank, error)
    except OSError:  # a full disk may be the very cause
        print(f"rank {rank}: {error}", file=sys.stderr)
    sys.stderr.flush()
    os._exit(1)  # a normal exit would wait for threads and for the other ranks
