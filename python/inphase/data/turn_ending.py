"""Makes a model stop where its chat template ends a reply."""

from dataclasses import replace
from typing import TypeVar

from inphase.config.options import EvalOptions, GenerateOptions, TrainOptions
from inphase.data.encoder import Encoder
from inphase.runtime.messages import say

Options = TypeVar("Options", TrainOptions, EvalOptions, GenerateOptions)


def stopping_where_taught(options: Options, encoder: Encoder) -> Options:
    """A base model does not know the token with which a chat template ends a reply."""
    ending = encoder.unstopped_ending()
    if ending is None or ending in options.stop_token_ids:
        return options
    say(f"the chat template ends a reply with the token {ending}, so the model will stop there")
    return replace(options, stop_token_ids=(*options.stop_token_ids, ending))


def mention_endless_template(encoder: Encoder) -> None:
    if encoder.uses_template and encoder.turn_ending() is None:
        say(
            "the chat template ends a reply with no special token of this tokenizer, so it does "
            "not teach the model to stop; put {{ eos_token }} after an assistant's text"
        )
