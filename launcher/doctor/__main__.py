"""`python -m launcher.doctor FOLDER`: one rank of an examination."""

from launcher.train.process import run_rank

if __name__ == "__main__":
    run_rank("launcher.doctor.worker")
