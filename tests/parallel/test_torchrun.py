"""Two torchrun agents stand for two machines. Where it can, the test runs this file in a network of its own, because
torchrun's store listens on every interface."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from tests.support.faults import freezable_environment, freeze, has_ended
from tests.support.server import ROOT, wait_until

pytestmark = pytest.mark.slow

ISOLATED = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
PROMPT = list(range(3, 103))


def isolated(scenario, *arguments, env=None):
    """Run a function of this file in a network of its own. Returns its report, and what all processes logged."""
    can_isolate = shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    command = *(ISOLATED if can_isolate else ()), sys.executable, "-m", "tests.parallel.test_torchrun"
    done = subprocess.run([*command, scenario.__name__, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_ranks_on_two_machines_match_one_rank_and_stop_together(tiny_model):
    from runtime.config import Config
    from runtime.execution.loading import load_runner
    from tests.support.driver import Driver

    report, _ = isolated(ask_and_stop, tiny_model)

    one = Driver(load_runner(Config(device="cpu", max_total_tokens=1000), tiny_model)).generate(PROMPT)
    expected = [[each.logprob, each.token, None] for each in one.logprobs]
    assert report["answers"] == [[0, expected], [99, expected]]
    assert report["capacity"] == 1000 and report["statuses"] == [0, 0] and not report["left"]


def test_a_frozen_rank_on_another_machine_is_located_and_ended(tiny_model, tmp_path):
    report, log = isolated(freeze_a_rank, tiny_model, env=freezable_environment(tmp_path))
    assert report["status"] == 503 and report["statuses"] == [1, 1]
    assert "in deadlock_in_native_code" in log.partition(f"ERROR rank 1 (process {report['pid']})")[2]


@contextmanager
def two_machines(model, more_flags=""):
    """Yields the two agents, a client, and all the processes below the agents."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        agents = []
        for node in range(2):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1"
            # Rank 0's sizes count, whatever the others were told.
            flags = f"--pp-size 2 --port 0 --device cpu --max-total-tokens {1000 + node} {more_flags}"
            command = f"{torchrun} --master-port {port} -m runtime {flags} --model".split()
            agents.append(subprocess.Popen([sys.executable, *command, model], stdout=subprocess.PIPE, text=True))
            stack.enter_context(agents[-1])
            stack.callback(agents[-1].terminate)
        url = next(line for line in agents[0].stdout if line.startswith("ready on ")).split()[-1]
        http = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        yield agents, http, [each for agent in agents for each in psutil.Process(agent.pid).children(recursive=True)]


def ask_and_stop(model):
    with two_machines(model) as (agents, http, processes):
        params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True}
        answers = [http.post("/generate", json=body).json()["meta_info"] for _ in range(2)]
        capacity = http.get("/cache/stats").json()["capacity"]
        processes[0].terminate()  # the server, which lets the other ranks go
        return {
            "answers": [[answer["cached_tokens"], answer["output_token_logprobs"]] for answer in answers],
            "capacity": capacity,
            "statuses": [agent.wait(60) for agent in agents],
            "left": [process.pid for process in processes if not has_ended(process)],
        }


def freeze_a_rank(model):
    with two_machines(model, "--attention-backend torch --watchdog-timeout 4") as (agents, http, processes):
        (rank,) = psutil.Process(agents[1].pid).children()
        freeze(rank)
        status = http.post("/generate", json={"input_ids": PROMPT}).status_code
        statuses = [agent.wait(60) for agent in agents]
        wait_until(lambda: all(map(has_ended, processes)))
        return {"pid": rank.pid, "status": status, "statuses": statuses}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
