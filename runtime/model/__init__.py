"""What a model is made of, and its forward pass.

A family turns a config.json into a `Decoder`: a description made of layers, with no tensors in it. Sizes, names and
the split over ranks all follow from that description. A `Transformer` is a description with its weights loaded.
Importing the families and the layers does not import torch.
"""
