"""`python -m launcher.train RUN_DIR`: one rank of a run."""

from launcher.train.process import run_rank

if __name__ == "__main__":
    run_rank("launcher.train.worker")
