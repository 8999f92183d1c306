"""From the queue to a row: who starts next, with what hit and which checkpoints, and who must give way."""
