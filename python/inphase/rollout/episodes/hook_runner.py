"""slime's generate hook, which reaches the sampler as it would SGLang."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.config.options import SamplingOptions
from inphase.rewards.user_code import Hook
from inphase.rollout.episodes.episode import Episode
from inphase.runtime.messages import brief
from inphase.serving.requests import Served
from inphase.serving.sglang_api import Generation

# The address in the hooks' `args`. No name under .invalid resolves, so nothing can be sent there.
HOST, PORT = "sampler.invalid", 80


@dataclass(frozen=True)
class Route:
    """`/generate`, for one episode."""

    served: Served
    episode: Episode
    parameters: dict[str, Any]

    async def answer(self, payload: dict[str, Any]) -> dict[str, Any]:
        given = self.parameters | (payload.get("sampling_params") or {})
        for name in ("temperature", "top_p", "top_k"):
            if given[name] != self.parameters[name]:
                raise InputError(
                    f"a request asks for {name} {brief(given[name])}, "
                    f"but the run samples with {self.parameters[name]}"
                )
        if "input_ids" not in payload:  # as slime does, with no special token added
            payload = payload | {"input_ids": self.served.encode(payload.get("text") or "")}
        ours = {"sampling_params": given, "return_logprob": True, "logprob_start_len": None}
        return await Generation(self.served, payload | ours).whole(self.episode.sampler)


current_route: ContextVar[Route] = ContextVar("current_route")


class HookRunner:
    def __init__(
        self,
        choice: str | Callable[..., object],
        args: object,
        served: Served,
        options: SamplingOptions,
        evaluation: bool,
    ) -> None:
        self._hook = Hook(
            choice, "--generate-hook", "sample, sampling_params", args, is_awaited=True
        )
        self.title = self._hook.title
        wants_to_know = "evaluation" in inspect.signature(self._hook.function).parameters
        self._keywords = {"evaluation": evaluation} if wants_to_know else {}
        self._served = served
        self._options = options

    async def play(self, episode: Episode) -> object:
        parameters: dict[str, Any] = {
            "temperature": self._options.temperature,
            "top_p": self._options.top_p,
            "top_k": self._options.top_k or -1,
            "max_new_tokens": episode.group.max_new_tokens,
            "stop": list(self._options.stop) or None,
            "stop_token_ids": list(self._options.stop_token_ids) or None,
            "skip_special_tokens": False,
            "no_stop_trim": True,
            "spaces_between_special_tokens": False,
        }
        structure = {"regex": self._options.regex, "response_format": self._options.response_format}
        parameters |= {name: value for name, value in structure.items() if value}
        current_route.set(Route(self._served, episode, parameters))
        result = self._hook(episode.sample, dict(parameters), **self._keywords)
        with self._hook.blamed():
            return await result if inspect.isawaitable(result) else result

    async def close(self) -> None:
        """It holds nothing."""
