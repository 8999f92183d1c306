"""Why marked tokens were not billed as a read: `usage.engine.miss`. Start at `finder`."""
