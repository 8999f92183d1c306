"""One replica on several ranks: tensor parallelism by head, pipeline parallelism by layer."""
