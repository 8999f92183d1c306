"""How much drafts gain: `python -m bench.speculation`."""
