"""Our versions of the functions that slime's hooks import."""

import asyncio
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, cast
from urllib.parse import urlsplit

from inphase._engine import InputError
from inphase.rewards import graders, user_code
from inphase.rewards.function import find_reward
from inphase.rewards.graders import boxed
from inphase.rollout.episodes.hook_runner import HOST, current_route
from inphase.runtime.http_client import post_json
from inphase.slime.sample import Sample

_STRICT_BOX_TAIL = 100  # characters

extract_answer = boxed.last_box


def grade_answer_verl(solution_str: str, ground_truth: object) -> bool:
    return bool(graders.grade("slime-math", Sample(response=solution_str, label=str(ground_truth))))


def get_deepscaler_rule_based_reward(response: str, label: object) -> object:
    return graders.grade("deepscaler", Sample(response=response, label=label))


def compute_score(
    solution_str: str, ground_truth: object, strict_box_verify: bool = False, **_: object
) -> object:
    """With `strict_box_verify`, the answer is a box near the end, and not an "Answer:" line."""
    if strict_box_verify and "\\boxed" not in solution_str[-_STRICT_BOX_TAIL:]:
        solution_str = ""
    name = "boxed_dapo" if strict_box_verify else "dapo"
    return graders.grade(name, Sample(response=solution_str, label=str(ground_truth)))


def load_function(path: str) -> Callable[..., Any]:
    return user_code.load_function(path, "load_function")


class SingletonMeta(type):
    """A class of this metaclass has one instance, which its first call makes."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if "_singleton" not in vars(cls):
            cls._singleton = super().__call__(*arguments, **keywords)
        return cls._singleton


async def async_rm(args: Any, sample: Sample, **_: object) -> object:
    """In a generate hook, the run's reward. A custom reward that calls it gets the grader."""
    if getattr(args, "custom_rm_path", None) and current_route.get(None):
        value = find_reward(args.custom_rm_path, args).call(sample)
        return await value if inspect.isawaitable(value) else value
    rm_type = sample.metadata.get("rm_type") or args.rm_type
    if rm_type == "remote_rm":
        return await find_reward(args.rm_url, args).call(sample)
    if not rm_type:
        raise InputError("async_rm needs --rm-type, or the row's metadata.rm_type")
    return graders.grade(graders.from_rm_type(str(rm_type).strip()), sample)


async def batched_async_rm(args: Any, samples: list[Sample], **_: object) -> Any:
    if getattr(args, "group_rm", False) and current_route.get(None):
        return await async_rm(args, cast(Any, samples))  # the custom reward takes them all
    return await asyncio.gather(*(async_rm(args, sample) for sample in samples))


def pop_first(args: Any, rollout_id: int, buffer: list[Any], num_samples: int) -> list[Any]:
    taken = buffer[:num_samples]
    del buffer[:num_samples]
    return taken


def get_log_probs_and_entropy(logits: Any, **_: object) -> tuple[None, dict[str, Any]]:
    return None, {"log_probs": logits.log_probs, "entropy": logits.entropy}


async def post(url: str, payload: Any, max_retries: int = 60, **_: object) -> Any:
    """The router's address in `args` leads to the run's own sampler."""
    if urlsplit(url).hostname == HOST:
        if (route := current_route.get(None)) is None or urlsplit(url).path != "/generate":
            raise InputError("only a generate hook can reach the sampler, and only at /generate")
        return await route.answer(payload)
    for _try in range(max_retries - 1):
        try:
            return await post_json(url, payload)
        except InputError:
            await asyncio.sleep(1)
    return await post_json(url, payload)


async def generate(args: Any, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    """One reply, which carries on from the sample's tokens if it has any."""
    route = current_route.get()
    if not sample.tokens:
        sample.tokens = route.served.encode(str(sample.prompt))
    payload = {"input_ids": sample.tokens, "sampling_params": sampling_params}
    answer = await route.answer(payload)
    ids, meta_info = answer["output_ids"], answer["meta_info"]
    logprobs = [entry[0] for entry in meta_info["output_token_logprobs"]]
    sample.tokens = sample.tokens + ids
    sample.response += answer["text"]
    sample.response_length += len(ids)
    sample.rollout_log_probs = (sample.rollout_log_probs or []) + logprobs
    if sample.loss_mask is not None:
        sample.loss_mask = sample.loss_mask + [1] * len(ids)
    sample.update_from_meta_info(args, meta_info)
    return sample


class GenerateState:
    aborted = False
    processor = None

    def __init__(self, args: Any) -> None:
        self.args = args

    @property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.args.hf_checkpoint)


@cache
def load_tokenizer(folder: str, **_: object) -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("a hook's tokenizer needs `pip install transformers`") from None
    # This class reads tokenizer.json as it is, as the run does.
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
