"""What a model makes of an image file: its limits, its hash, its tokens and its pixels. No torch."""
