"""Turns a GGUF file into an ordinary checkpoint folder, whose weights stay in the file.

`derive`, and all that it imports, runs once for each file, in a process of its own. A server needs none of that.
"""
