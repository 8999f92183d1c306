"""Where a tenant's prompts stop sharing a prefix that they could have shared, and which text is to blame."""
