"""The editing task: a file, a rename that touches several of its lines, and the file as it should come back."""

_OLD_NAME = "stock"
_NEW_NAME = "quantities"

_FILE = '''\
import csv
from dataclasses import dataclass, field
from pathlib import Path


class OutOfStockError(Exception):
    """Raised when an order asks for more than the warehouse holds."""


@dataclass
class Warehouse:
    name: str
    reorder_level: int = 10
    stock: dict[str, int] = field(default_factory=dict)

    def receive(self, sku: str, amount: int) -> None:
        if amount <= 0:
            raise ValueError(f"amount must be positive, got {amount}")
        self.stock[sku] = self.stock.get(sku, 0) + amount

    def ship(self, sku: str, amount: int) -> int:
        """Remove items for an order and return how many are left."""
        available = self.stock.get(sku, 0)
        if amount > available:
            raise OutOfStockError(f"{self.name} has only {available} of {sku}")
        self.stock[sku] = available - amount
        return available - amount

    def to_reorder(self) -> list[str]:
        return sorted(sku for sku, count in self.stock.items() if count < self.reorder_level)


def load_warehouse(path: Path) -> Warehouse:
    warehouse = Warehouse(name=path.stem)
    with path.open(newline="") as handle:
        for row in csv.DictReader(handle):
            warehouse.receive(row["sku"], int(row["amount"]))
    return warehouse
'''

REQUEST = f"""Here is warehouse.py:

```python
{_FILE}```

Rename the field `{_OLD_NAME}` to `{_NEW_NAME}` everywhere. Reply with the whole updated file, and nothing else."""

EDITED_FILE = _FILE.replace(_OLD_NAME, _NEW_NAME)

# It has steps with drafts too, but no phrase of the task.
WARM_UP = "Repeat this list twice: plum, fig, lime, pear, kiwi, date, plum, fig, lime, pear, kiwi, date."
