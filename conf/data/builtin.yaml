# The language reference that ships with Python.
path: null
