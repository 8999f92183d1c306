"""The front doors: thin translators between wire formats and the service."""
