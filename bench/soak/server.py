"""`python -m runtime`, except that it remembers fewer of each tenant's requests.

The front keeps recent requests, to explain misses and losses. At the soak's pace, those histories would reach their
usual bounds only after hours: until then they would grow like a leak, and never drop an entry.
"""

from runtime.cli.main import main
from runtime.diagnosis.losses import history
from runtime.diagnosis.misses import finder as misses

REMEMBERED_REQUESTS = 128

if __name__ == "__main__":
    history.MAX_TURNS = REMEMBERED_REQUESTS
    misses.MAX_REQUESTS = REMEMBERED_REQUESTS
    main()
