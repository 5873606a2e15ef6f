"""The options of `inphase serve`."""

from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.config.options import DecodingOptions, ModelOptions
from inphase.config.schema import option, option_of
from inphase.config.text_options import TextOptions
from inphase.config.tuning_options import QuantizationOptions

KEY_VARIABLE = "INPHASE_API_KEY"
USUAL_CONTEXT = 32768


@dataclass(frozen=True)
class TinkerOptions:
    """Tinker's API."""

    tinker: bool = option("Also train, for clients of the Tinker SDK.", False)
    out: str | None = option("Where their checkpoints go.", None, kind="path", metavar="DIR")
    model_name: str | None = option(
        "The base model's name for clients, which load the tokenizer by it.",
        None,
        shown_default="as --model",
    )
    all_weights: bool = option("Let one client at a time train all weights, and no adapter.", False)
    max_clients: int = option("Most training clients at once.", 64, at_least=1)


@dataclass(frozen=True)
class ServeOptions(TinkerOptions, QuantizationOptions, DecodingOptions, ModelOptions):
    """Serving."""

    host: str = option("Where to listen. Any but a loopback address needs an API key.", "127.0.0.1")
    port: int = option("0 takes any that is free.", 30000, at_least=0, at_most=65535)
    api_key: str | None = option(
        "Clients must send it as a bearer token. Other users can read a command line.",
        None,
        shown_default=f"${KEY_VARIABLE}",
    )
    max_length: int | None = option(
        "Most tokens in a prompt and its reply together.",
        None,
        at_least=2,
        at_most=2**24,
        shown_default=f"the model's context, up to {USUAL_CONTEXT}",
    )
    images: bool = option("Load the model's vision tower, if it has one, to take images.", True)
    max_image_pixels: int | None = option_of(
        TextOptions, "max_image_pixels", "Scale larger images down to this area."
    )
    min_image_pixels: int | None = option_of(
        TextOptions, "min_image_pixels", "Scale smaller images up to this area."
    )
    max_requests: int = option("Most replies running or waiting.", 4096, at_least=1)
    adapters: dict[str, Any] | None = option(  # noqa: RUF009  (it makes a field)
        'LoRA folders by name, such as `{"math": "runs/math/adapter"}`. '
        "A request's `model` chooses one.",
        None,
    )
    max_adapters: int = option(
        "Most adapters that share a batch. Requests for further ones wait.",
        8,
        at_least=1,
        at_most=256,
    )
    chat_template: str | None = option(
        "A Jinja template to use instead of the model's.", None, kind="path", metavar="FILE"
    )
    chat_template_kwargs: dict[str, Any] | None = option(  # noqa: RUF009  (it makes a field)
        "Variables for the template, which a request may override.", None
    )

    @property
    def has_many_adapters(self) -> bool:
        return bool(self.adapters) or (self.tinker and not self.all_weights)

    def __post_init__(self) -> None:
        rules: list[tuple[object, str]] = [
            (self.tinker and not self.out, "--tinker needs --out, for its clients' checkpoints"),
            (
                not self.tinker and (self.out or self.all_weights or self.model_name),
                "--out, --all-weights and --model-name need --tinker",
            ),
            (
                self.adapter and (self.adapters or self.tinker),
                "--adapter does not go with --adapters or --tinker",
            ),
            (
                self.all_weights and (self.adapters or self.random_weights),
                "--all-weights does not go with --adapters or --random-weights",
            ),
            (
                self.all_weights and self.quantization != "none",
                "--all-weights does not go with --quantization",
            ),
            (
                not all(isinstance(each, str) for each in (self.adapters or {}).values()),
                "--adapters must give a folder for each name",
            ),
            (self.model in (self.adapters or {}), "an adapter cannot have the model's name"),
        ]
        for is_broken, message in rules:
            if is_broken:
                raise InputError(message)
