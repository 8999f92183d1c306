"""Tells a caller why the cache did less for a request than it might have. There are two questions, a folder each.

- `misses` is about the bill: why were marked tokens not billed as a read? It remembers the breakpoints that each
  recent request kept, from the moment of its admission.
- `losses` is about the work: why were tokens of this conversation computed again? It remembers each chat's latest
  turns with their replies, marked or not, from the moment that they end.

Both take a `subject`, and give one of the `answers`. They only explain: nothing here changes what is cached or billed.
They keep hashes and counts, never text or tokens, and read no clock. Each tenant has bounded histories of its own,
so nobody's traffic shows in another's, or pushes it out.
"""
