# The plan chooses a layout that fits.
zero: auto
offload: auto
recompute: auto
node_copy: auto
