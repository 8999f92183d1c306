"""What streaming costs the server's front process: `python -m bench.streaming`.

Many clients stream from a real server on a model so small that the steps matter little. The figure is tokens for each
second of the front's CPU time, which is what one core could carry. Tokens per event shows how much of that is owed
to coalescing; at 1.0 every token was an event of its own. Tokens/s is by the wall clock, with the steps and the
clients on the same machine.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import tyro

from bench.rig import cpu_s

_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}


def _bodies(num_tokens: int) -> dict[str, dict[str, Any]]:
    sampling = {"ignore_eos": True, "temperature": 1.0}
    messages = [{"role": "user", "content": "Hello"}]
    return {
        "/generate": {"text": "Hello", "sampling_params": sampling | {"max_new_tokens": num_tokens}},
        "/v1/completions": sampling | {"prompt": "Hello", "max_tokens": num_tokens},
        "/v1/chat/completions": sampling | {"messages": messages, "max_tokens": num_tokens},
        "/v1/messages": sampling | {"messages": messages, "max_tokens": num_tokens},
    }


async def _count_events(port: int, route: str, body: dict[str, Any]) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body | {"stream": True})
    head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(data)}"
    writer.write(f"{head}\r\n\r\n{data}".encode())
    reply = await reader.read()
    writer.close()
    assert reply.startswith(b"HTTP/1.1 200") and b'"error"' not in reply, reply[:500]
    return reply.count(b"data: {")


async def _measure(front: psutil.Process, port: int, num_clients: int, num_tokens: int) -> None:
    print(f"{'route':<22}{'tokens per CPU second':>22}{'tokens per event':>18}{'tokens/s':>12}")
    for route, body in _bodies(num_tokens).items():
        before_s = cpu_s(front)
        started = time.perf_counter()
        num_events = sum(await asyncio.gather(*(_count_events(port, route, body) for _ in range(num_clients))))
        front_s = cpu_s(front) - before_s
        total = num_clients * num_tokens
        rate = total / (time.perf_counter() - started)
        print(f"{route:<22}{total / front_s:>22,.0f}{total / num_events:>18.2f}{rate:>12,.0f}")


def main(clients: int = 256, tokens: int = 256) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        flags = f"--load-format dummy --port 0 --threads 1 --max-running-requests {clients} --chunked-prefill-size 1024"
        command = [sys.executable, "-m", "runtime", "--model", folder, *flags.split()]
        command += ["--max-total-tokens", str(clients * (tokens + 64))]
        command += ["--speculative-algorithm", "none"]  # a step with a draft would put several tokens in one event
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                ready = next(line for line in server.stdout or () if line.startswith("ready on "))
                port = int(ready.rpartition(":")[2])
                asyncio.run(_measure(psutil.Process(server.pid), port, clients, tokens))
            finally:
                server.terminate()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
