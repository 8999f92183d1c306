"""Chat templates: running one safely, learning what it can express, and making up for the rest."""
