"""The bytes of a token and of a checkpoint, for any model's config. Start at `model_costs`."""
