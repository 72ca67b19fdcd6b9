# A local job detects its own.
name: auto
