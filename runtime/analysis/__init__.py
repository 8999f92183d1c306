"""The commands that answer questions with no model running. Each has one file here; start there.

- `simulation`: the hit rate at each capacity. It reads `traces`, runs `replays`, and returns one of the `reports`.
- `explanation`: what each tenant hit and paid. It reads `traces`, finds `breaks`, and returns one of the `reports`.
- `inspection`: whether a model runs, and what fits. For a model that does not run, it falls back on `sizes`.
"""
