"""`python -m launcher.script RUN`: one rank of a user's script."""

import sys

from launcher.run_folder import RunFolder
from launcher.script.worker import run_script

if __name__ == "__main__":
    run_script(RunFolder(sys.argv[1]))
