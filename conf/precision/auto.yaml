# The plan chooses, from the hardware and the model's size.
format: auto
