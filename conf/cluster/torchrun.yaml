# One node of a job whose nodes are started by hand or by Kubernetes, with NODE_RANK, MASTER_ADDR and MASTER_PORT.
kind: torchrun
max_restarts: 0
