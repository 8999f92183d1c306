"""Times the `Engine` of whichever checkout is on the path, for `sides.Checkout`.

It reads one JSON request a line, and prints one JSON reply a line. It may use only what every release offers.
"""

import json
import sys
import time
from typing import Any

import runtime


def _answer(engine: runtime.Engine, request: dict[str, Any]) -> dict[str, Any]:
    if request.get("flush"):
        engine.flush_cache()
        return {}
    start = time.perf_counter()
    outputs = engine.generate(**request)
    return {"seconds": time.perf_counter() - start, "outputs": outputs}


def main(model: str, threads: str, settings: str) -> None:
    with runtime.Engine(model, device="cpu", threads=int(threads), **json.loads(settings)) as engine:
        print(json.dumps({"package": runtime.__file__}), flush=True)
        for line in sys.stdin:
            print(json.dumps(_answer(engine, json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
