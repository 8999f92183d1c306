"""Reads a request log, a Mooncake trace, request bodies or lists of token ids into one form.

`sources` tells which kind a file holds, and has `logs`, `mooncake` or `bodies` make an `item` of each record.
`trace` then works out which prefixes the items share.
"""
