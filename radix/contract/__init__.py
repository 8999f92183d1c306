"""The prompt-cache contract: breakpoints, bills and leases."""
