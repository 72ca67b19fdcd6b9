# torchrun on this machine.
kind: local
