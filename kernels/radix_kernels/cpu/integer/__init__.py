"""Products with quantized weights, which stay packed in memory.

Each group of 32 activations of a token is rounded to int8 with a scale of its own. A group's sum with the weights'
codes is an exact integer, and those sums are scaled and added in float32, in the order of the depth. So a result
depends on its own token alone, and not on the instruction that made the sums.
"""
