"""Two torchrun agents stand for two machines. Where it can, the test runs this file in a network of its own, because
torchrun's store listens on every interface."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

pytestmark = pytest.mark.slow

ISOLATED = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
PROMPT = list(range(3, 103))


def test_ranks_on_two_machines_match_one_rank_and_stop_together(tiny_model):
    from runtime.config import Config
    from runtime.execution.loading import load_runner
    from tests.support.driver import Driver

    can_isolate = shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    command = *(ISOLATED if can_isolate else ()), sys.executable, __file__, tiny_model
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))

    one = Driver(load_runner(Config(device="cpu", max_total_tokens=1000), tiny_model)).generate(PROMPT)
    expected = [[each.logprob, each.token, None] for each in one.logprobs]
    assert report["answers"] == [[0, expected], [99, expected]]
    assert report["capacity"] == 1000 and report["statuses"] == [0, 0] and not report["left"]


def two_machines(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        agents = []
        for node in range(2):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1"
            # Rank 0's sizes count, whatever the others were told.
            flags = f"--pp-size 2 --port 0 --device cpu --max-total-tokens {1000 + node}"
            command = f"{torchrun} --master-port {port} -m runtime {flags} --model".split()
            agents.append(subprocess.Popen([sys.executable, *command, model], stdout=subprocess.PIPE, text=True))
            stack.enter_context(agents[-1])
            stack.callback(agents[-1].terminate)
        url = next(line for line in agents[0].stdout if line.startswith("ready on ")).split()[-1]
        http = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True}
        answers = [http.post("/generate", json=body).json()["meta_info"] for _ in range(2)]
        capacity = http.get("/cache/stats").json()["capacity"]
        processes = [each for agent in agents for each in psutil.Process(agent.pid).children(recursive=True)]
        processes[0].terminate()  # the server, which lets the other ranks go
        return {
            "answers": [[answer["cached_tokens"], answer["output_token_logprobs"]] for answer in answers],
            "capacity": capacity,
            "statuses": [agent.wait(60) for agent in agents],
            "left": [process.pid for process in processes if process.is_running()],
        }


if __name__ == "__main__":
    print(json.dumps(two_machines(sys.argv[1])))
