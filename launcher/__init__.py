"""halfstep: large-model training with a precision recipe that it can prove is in force."""
