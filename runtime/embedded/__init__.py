"""`Engine`: the server as a Python object, with no HTTP."""
