"""How a reply is sampled: as the config says, or else as its request did, or else as the target."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dflash.config import SamplingConfig
from dflash.data.requests import Stated

SETTINGS = {"temperature", "top_p", "top_k", "max_new_tokens"}
SERVERS_TEMPERATURE = 1.0  # of vLLM and the OpenAI API, where none is stated


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    stop_tokens: frozenset[int] = frozenset()
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    schema: str = ""  # the JSON schema that the reply must follow, as text

    @classmethod
    def of(cls, stop_tokens: Iterable[int], temperature: float = 0.0) -> "Sampling":
        return cls(temperature, frozenset(stop_tokens))

    @property
    def truncates(self) -> bool:
        """Whether top_p or top_k leaves any token out."""
        return self.top_p < 1 or self.top_k > 0

    @property
    def stated(self) -> Stated:
        """The settings, as a request would state them. The stop tokens are the target's."""
        own = Stated(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)
        return own | Stated(schema=self.schema) if self.schema else own


@dataclass(frozen=True)
class SamplingRules:
    """The config's and the target's say in each request's sampling."""

    settings: SamplingConfig
    of_target: Stated  # its generation_config.json
    stop_tokens: frozenset[int]

    def sampling(self, logged: Stated, is_request: bool = False) -> Sampling:
        chosen, default = self._chosen(logged), self.settings.default_temperature
        if default == "auto":
            default = SERVERS_TEMPERATURE if is_request else 0.0
        schema = chosen.get("schema", "") if self.settings.schemas else ""
        if not (temperature := float(chosen.get("temperature", default))):
            return Sampling(stop_tokens=self.stop_tokens, schema=schema)
        top_p, top_k = float(chosen.get("top_p", 1)), chosen.get("top_k", 0)
        return Sampling(temperature, self.stop_tokens, top_p, top_k, schema)

    def limit(self, logged: Stated) -> int:
        """The most tokens of a reply."""
        return self._chosen(logged).get("max_new_tokens", self.settings.default_new_tokens)

    def _chosen(self, logged: Stated) -> Stated:
        given = self.settings.model_dump(include=SETTINGS)
        numbers = {key: value for key, value in given.items() if value != "auto"}
        return self.of_target | logged | numbers  # type: ignore[return-value]


def to_json(stated: Mapping[str, object]) -> str:
    """Stated sampling as a shard stores it. It is empty if nothing is stated."""
    return json.dumps(stated, sort_keys=True) if stated else ""


def from_json(stored: str) -> Stated:
    return json.loads(stored or "{}")
