# The A100s of Narayanan et al. 2021, with the network fitted on their ZeRO-3 rate for 175B on 1536 GPUs.
defaults: [a100-80g]
network_gb_per_s: 23.5
