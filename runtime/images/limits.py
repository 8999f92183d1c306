"""The limits on images. Each is above real use, and is checked before any pixel is decoded."""

MAX_IMAGES = 1000  # in one request. An agent resends all of its screenshots on every turn
MAX_PIXELS = 80_000_000  # of one image. Phones save up to 64 million, and Pillow warns from 89 million
MAX_EDGE = 65_535  # the most that a JPEG can have. Scaling takes memory by the longer edge, however thin the image
MAX_BYTES = 20 * 2**20  # of one file, or `MAX_BYTES_PER_PIXEL` if that is more
MAX_BYTES_PER_PIXEL = 4  # `Engine` saves a picture without loss, which for a photo is near 3
