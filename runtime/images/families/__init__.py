"""The size arithmetic of each family's image processor, so that the front can count tokens without `transformers`.

Each divides and rounds floats in the same order as that processor, since a last bit can decide a row of tokens.
"""
