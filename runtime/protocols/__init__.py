"""Translators that turn a request body into a job, and its updates into a reply. They know no HTTP."""
