"""Why a conversation's tokens were computed again: `usage.engine.loss`. Start at `finder`."""
