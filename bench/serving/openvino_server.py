"""A minimal server around OpenVINO GenAI's continuous batching: `openvino_server.py GGUF [NAME=VALUE ...] SOCKET`.

It runs in OpenVINO's own environment, and imports nothing of this project. A name in capitals is a property of the
device, and any other is a field of `SchedulerConfig`.
"""

import itertools
import json
import socket
import sys
import threading
import time
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

_SCHEDULER = {"enable_prefix_caching": True, "num_kv_blocks": 640}  # of 32 tokens: as many as llama-server gets


class Pipeline:
    def __init__(self, gguf: str, settings: dict[str, str]) -> None:
        scheduler = genai.SchedulerConfig()
        fields = {name: json.loads(value) for name, value in settings.items() if not name.isupper()}
        for name, value in (_SCHEDULER | fields).items():
            setattr(scheduler, name, value)
        properties = {name: value for name, value in settings.items() if name.isupper()}
        self._pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)
        self._tokenizer = self._pipeline.get_tokenizer()
        self._waiting: SimpleQueue[tuple[list[list[int]], Any, Future[list[Any]]]] = SimpleQueue()
        self._ids = itertools.count()
        self._at_once = scheduler.max_num_seqs

    def run(self) -> None:
        """Step for ever. The prompts of one call enter together, so they stay in the same steps."""
        running: dict[Future[list[Any]], list[Any]] = {}
        while True:
            while not running or (len(running) < self._at_once and not self._waiting.empty()):
                prompts, config, future = self._waiting.get()
                tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
                running[future] = [self._pipeline.add_request(next(self._ids), tensor, config) for tensor in tensors]
            self._pipeline.step()
            for future, handles in list(running.items()):
                if all(handle.get_status() != genai.GenerationStatus.RUNNING for handle in handles):
                    future.set_result([handle.read_all()[0] for handle in running.pop(future)])

    def limit(self, at_once: int) -> dict[str, Any]:
        """Further requests wait outside the pipeline."""
        self._at_once = at_once
        return {}

    def generate(self, input_ids: list[list[int]], new_tokens: int, logprobs: int = 0) -> dict[str, Any]:
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, logprobs=logprobs)
        future: Future[list[Any]] = Future()
        start = time.perf_counter()
        self._waiting.put((input_ids, config, future))
        outputs = future.result()
        return {
            "seconds": time.perf_counter() - start,
            "output_ids": [output.generated_ids for output in outputs],
            "logprobs": [output.generated_log_probs for output in outputs],
        }

    def chat(self, messages: list[dict[str, str]], max_tokens: int, **_: Any) -> dict[str, Any]:
        """Always greedy, and on past the end of the reply, as the benchmark asks."""
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompt = self._tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist()
        (reply,) = self.generate([prompt], max_tokens)["output_ids"]
        return {
            "choices": [{"message": {"role": "assistant", "content": self._tokenizer.decode(reply)}}],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(reply)},
        }


def serve(pipeline: Pipeline, listener: socket.socket) -> None:
    routes: dict[str, Any] = {
        "/limit": pipeline.limit,
        "/generate": pipeline.generate,
        "/v1/chat/completions": pipeline.chat,
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._reply({})

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self._reply(routes[self.path](**request))

        def _reply(self, content: dict[str, Any]) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    # The first steps rearrange the weights, and compile kernels for a full step, for 16 sequences, and for one.
    pipeline.generate([[token] * 16 for token in range(16)], 2)
    pipeline.generate([[16]], 2)
    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


def main(gguf: str, *arguments: str) -> None:
    *settings, descriptor = arguments
    pipeline = Pipeline(gguf, dict(setting.split("=", 1) for setting in settings))
    threading.Thread(target=serve, args=(pipeline, socket.socket(fileno=int(descriptor))), daemon=True).start()
    pipeline.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
