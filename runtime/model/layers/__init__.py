"""The layers that families are made of, one idea in each file.

Each layer has two classes. The first describes it: its sizes, its weights' names, and how it splits over ranks.
Its `load` returns the second, which holds the packed weights and computes.

On a single rank, a layer computes only through the back end's operations. The CPU back end replays a pass from the
list of those, and would leave out anything that torch did in between.
"""
