"""SGLang: its command line and its API. The user starts it."""

import httpx2

from dflash.catalog.families import family
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine
from dflash.engines.http import Server
from dflash.engines.interface import Counters, Request


def arguments(deployment: Deployment) -> list[str]:
    d = deployment
    words = ["--model-path", d.model, *d.hub_flags, "--dtype", "bfloat16"]
    words += ["--tp-size", str(d.tensor_parallel)] * (d.tensor_parallel > 1)
    words += [*d.template_flags("--chat-template", "--default-chat-template-kwargs")]
    words += ["--speculative-algorithm", d.method.upper()]
    words += ["--speculative-draft-model-path", str(d.home / "drafter")]
    if d.method == "dspark":
        return [*words, "--speculative-dspark-block-size", str(d.draft_length)]
    return [*words, "--speculative-num-draft-tokens", str(d.draft_length + 1)]  # with the anchor


class SglangServer(Server):
    """SGLang's API, whose counters come with each reply."""

    def __init__(self, url: str, key: str = "") -> None:
        super().__init__(url, key)
        self._counted: list[Counters] = []

    def tokens(self, request: Request, repeat: int) -> list[int]:
        body = {
            "input_ids": list(request.prompt),
            "extra_key": self.salt(repeat),  # of the prefix cache
            "sampling_params": {
                "max_new_tokens": request.max_new_tokens,
                "stop_token_ids": sorted(request.sampling.stop_tokens),
                "temperature": request.sampling.temperature,
                "top_k": request.sampling.top_k or -1,
                "top_p": request.sampling.top_p,
                "json_schema": request.sampling.schema or None,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
            },
        }
        return self.ask("/generate", self._read, body)

    def _read(self, response: httpx2.Response) -> list[int]:
        answer = response.json()
        names = "spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts"
        self._counted.append(Counters(*(answer["meta_info"].get(name, 0) for name in names)))
        return list(answer["output_ids"])

    def counters(self) -> Counters:
        return Counters(*map(sum, zip(*self._counted, strict=True)))

    def accepted_by_slot(self) -> list[float]:
        return []

    def version(self) -> str:
        return self.ask("/server_info", lambda r: r.json()["version"])


class Sglang(Engine):
    server = SglangServer

    @classmethod
    def commands(cls, deployment: Deployment) -> list[list[str]]:
        return [["python", "-m", "sglang.launch_server", *arguments(deployment)]]

    @classmethod
    def unsupported_reason(cls, deployment: Deployment) -> str:
        if deployment.method == "dspark" and family(deployment.model_type).scales_embeddings:
            return "SGLang would give this drafter scaled embeddings, and accept few drafts."
        return ""
