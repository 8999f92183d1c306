"""The limits on images. Each is above real use, and is checked before any pixel is decoded."""

MAX_IMAGES = 1000  # in one request. An agent resends all of its screenshots on every turn
MAX_BYTES = 20 * 2**20  # of one file
MAX_PIXELS = 80_000_000  # of one image. Phones save up to 64 million, and Pillow warns from 89 million
