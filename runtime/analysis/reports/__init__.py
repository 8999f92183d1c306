"""What `simulate` and `explain` return, and how that shows itself in a terminal or a notebook."""
