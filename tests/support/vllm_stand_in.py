"""In place of vLLM: a server on loopback that TRL's own client talks to, and an engine for colocate mode.

A completion depends only on its prompt and on the number of the sample, so any mix-up of rows changes the training.
"""

import os
import random
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import dumps, loads
from types import SimpleNamespace
from urllib.parse import urlparse

import torch.distributed as dist
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer

LOG_PROBABILITY = -5.5  # of every token


def completion(prompt, sample):
    chance = random.Random(repr((prompt, sample)))
    return [chance.randrange(3, 257) for _ in range(chance.randrange(2, 7))]


def choice(prompt, sample):
    ids = completion(prompt, sample)
    logprobs = {
        "tokens": [f"token_id:{token}" for token in ids],
        "token_logprobs": [LOG_PROBABILITY] * len(ids),
        "top_logprobs": [None] * len(ids),
    }
    return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        model = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False, "quantization": None}
        config = {"weight_transfer_config": {}, "model_config": model}
        self.answer({"data": [{"id": "policy"}], "world_size": 1, "vllm_config": config})

    def do_POST(self):
        body = loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        self.server.posts.append((self.path, body))
        prompts = body["prompt"] if self.path == "/v1/completions" else []
        self.answer({"choices": [choice(prompt, sample) for prompt in prompts for sample in range(body["n"])]})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """The server's address, and a list that gets the path and the body of each POST."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.posts
        finally:
            server.shutdown()


class Session:
    """As much of `requests` as TRL's client uses. That package comes with vLLM."""

    def mount(self, *_):
        pass

    def get(self, url, params=None):
        return self._request("GET", url, None)

    def post(self, url, json=None):
        return self._request("POST", url, dumps(json or {}))

    def _request(self, method, url, body):
        with closing(HTTPConnection("127.0.0.1", urlparse(url).port)) as connection:
            connection.request(method, urlparse(url).path, body)
            response = connection.getresponse()
            answer = loads(response.read())
        return SimpleNamespace(status_code=response.status, headers={}, json=lambda: answer)


class Engine:
    """vLLM's `LLM`. It keeps the prompts and the weights that it gets."""

    def __init__(self, **_):
        assert (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) == (dist.get_rank(), dist.get_world_size())
        self.prompts, self.weights = [], []
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    def load_weights(self, named):
        self.weights += [(name, weight.detach().clone()) for name, weight in named]

    def reset_prefix_cache(self):
        pass

    def generate(self, rows, sampling_params, use_tqdm):
        prompts = [row["prompt_token_ids"] for row in rows]
        self.prompts += prompts
        return [self._answer(prompt, sampling_params.logprobs is not None) for prompt in prompts]

    def _answer(self, prompt, with_logprobs):
        ids = completion(prompt, 0)
        logprobs = [{token: SimpleNamespace(rank=1, logprob=LOG_PROBABILITY)} for token in ids]
        output = SimpleNamespace(token_ids=ids, logprobs=logprobs if with_logprobs else None)
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[output])


def install(address=None):
    """Give TRL, in this process, the names that it would have imported. Weights go by HTTP in place of NCCL."""

    def send_weights(iterator, trainer_args):
        Session().post(f"{address}/weights", json={name: weight.tolist() for name, weight in iterator})

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")  # nothing uses the port
    for module in (vllm_client, vllm_generation, distillation_trainer):
        module.is_vllm_available = lambda min_version=None: min_version is None
    vllm_generation.LLM, vllm_generation.SamplingParams = Engine, SimpleNamespace
    vllm_client.is_requests_available = lambda: True
    vllm_client.requests = SimpleNamespace(Session=Session, get=Session().get)
    vllm_client.Retry = vllm_client.HTTPAdapter = SimpleNamespace
    vllm_client.get_ip, vllm_client.NCCLTrainerSendWeightsArgs = lambda: "127.0.0.1", SimpleNamespace
    vllm_client.NCCLWeightTransferEngine = SimpleNamespace(
        trainer_init=lambda _: None, trainer_send_weights=send_weights
    )
    connect = vllm_client.VLLMClient.init_communicator  # it refuses the CPU
    vllm_client.VLLMClient.init_communicator = lambda client, device: connect(client, "cuda")
