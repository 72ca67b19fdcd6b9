"""The worker that torchrun starts on every rank: its loop, and the loop's callbacks."""
