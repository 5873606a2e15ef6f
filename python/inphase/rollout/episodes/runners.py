"""Who plays a run's episodes."""

from dataclasses import replace
from typing import TypeVar

from inphase._engine import InputError
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.rl_options import reward_choices
from inphase.config.schema import flag
from inphase.data.encoder import Encoder
from inphase.hf.source import ModelSource
from inphase.rewards.reward_model import names_a_model
from inphase.rewards.sample_maker import response_text
from inphase.rollout.episodes.chat_runners import AgentRunner, EnvironmentRunner
from inphase.rollout.episodes.episode import Episode, EpisodeRunner
from inphase.rollout.episodes.hook_runner import HookRunner
from inphase.sample import Sample
from inphase.serving.requests import Served

Options = TypeVar("Options", TrainOptions, EvalOptions)


class PlainRunner:
    """One reply to the row's prompt, for when engines sample it, or other sets have episodes."""

    title = "sampling"

    def __init__(self, source: ModelSource, stop: tuple[str, ...]) -> None:
        self._tokenizer = source.tokenizer
        self._stop = stop

    async def play(self, episode: Episode) -> Sample:
        prompt, sample = episode.group.prompt, episode.sample
        reply = await episode.reply_to(
            prompt, episode.group.max_new_tokens, (), episode.group.grammar
        )
        sample.tokens, sample.response_length = prompt + reply.tokens, len(reply.tokens)
        sample.rollout_log_probs, sample.truncated = reply.logprobs, reply.truncated
        sample.response = response_text(self._tokenizer, reply, self._stop)
        return sample

    async def close(self) -> None:
        """It holds nothing."""


def served_by(options: TrainOptions | EvalOptions, source: ModelSource) -> Served:
    why_no_images = _obstacle_to_images(options)
    if not why_no_images and options.vision == "auto":
        why_no_images = (
            "the rows have none, so the vision tower is not loaded; pass --vision frozen"
        )
    has_engines = isinstance(options, TrainOptions) and options.has_engines
    return Served(
        source,
        options.max_length or source.info.max_positions,
        why_no_images,
        turn_endings=options.stop_token_ids,
        why_no_grammars="the run samples on separate engines" if has_engines else "",
        why_no_steering="an episode samples the distribution that the run trains on",
    )


def for_image_rows(options: Options) -> Options:
    """With the vision tower, unless the job cannot take images."""
    if obstacle := _obstacle_to_images(options):
        raise InputError(f"{options.data} has images, but {obstacle}")
    return replace(options, vision="frozen") if options.vision == "auto" else options


def _obstacle_to_images(options: TrainOptions | EvalOptions) -> str:
    if options.generate_hook:
        return "--generate-hook takes none; --environment and --agent do"
    if any(map(names_a_model, reward_choices(options.reward))):
        return "a reward model would not see them"
    if isinstance(options, TrainOptions) and options.has_engines:
        return "separate engines take none; drop --engines and --engine-urls"
    return ""


def runner_of(
    options: TrainOptions | EvalOptions, source: ModelSource, args: object
) -> EpisodeRunner:
    if len(options.episode_options) > 1:
        raise InputError(f"give only one of {' and '.join(map(flag, options.episode_options))}")
    served = served_by(options, source)
    if options.environment:
        return EnvironmentRunner(options.environment, served, Encoder(source, options), options)
    if options.agent:
        return AgentRunner(options.agent, served, Encoder(source, options), options)
    if options.generate_hook:
        is_held_out = isinstance(options, EvalOptions)
        return HookRunner(options.generate_hook, args, served, options, is_held_out)
    return PlainRunner(source, options.stop)
