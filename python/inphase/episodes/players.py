"""Who plays a run's episodes."""

from inphase._engine import InputError
from inphase.encoder import Encoder
from inphase.episodes.chat_players import AgentPlayer, EnvironmentPlayer
from inphase.episodes.episode import Episode, Player
from inphase.episodes.hook_player import HookPlayer
from inphase.options import EvalOptions, TrainOptions
from inphase.sample import Sample
from inphase.sample_maker import response_text
from inphase.schema import flag
from inphase.serving.requests import Served
from inphase.source import ModelSource


class PlainPlayer:
    """One reply to the row's prompt, for when engines elsewhere sample it."""

    title = "sampling"

    def __init__(self, source: ModelSource) -> None:
        self._tokenizer = source.tokenizer

    async def play(self, episode: Episode) -> Sample:
        prompt, sample = episode.group.prompt, episode.sample
        reply = await episode.reply_to(prompt, episode.group.max_new_tokens)
        sample.tokens, sample.response_length = prompt + reply.tokens, len(reply.tokens)
        sample.rollout_log_probs, sample.truncated = reply.logprobs, reply.truncated
        sample.response = response_text(self._tokenizer, reply)
        return sample

    async def close(self) -> None:
        """It holds nothing."""


def served_by(options: TrainOptions | EvalOptions, source: ModelSource) -> Served:
    return Served(source, options.max_length or source.info.max_positions)


def player_of(options: TrainOptions | EvalOptions, source: ModelSource, args: object) -> Player:
    if len(options.players) > 1:
        raise InputError(f"give only one of {' and '.join(map(flag, options.players))}")
    served = served_by(options, source)
    if options.environment:
        return EnvironmentPlayer(options.environment, served, Encoder(source, options), options)
    if options.agent:
        return AgentPlayer(options.agent, served, Encoder(source, options), options)
    if options.generate_hook:
        is_held_out = isinstance(options, EvalOptions)
        return HookPlayer(options.generate_hook, args, served, options, is_held_out)
    return PlainPlayer(source)
