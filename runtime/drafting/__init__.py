"""Guesses a request's next tokens from text that it, or its tenant, has seen. No torch and no clock."""
