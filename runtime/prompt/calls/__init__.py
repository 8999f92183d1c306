"""Tool calls in the models' own formats. Each is described once, and is written, parsed and enforced from that."""
