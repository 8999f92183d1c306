"""The step loop in its own process, and the protocol-neutral service in front of it."""
