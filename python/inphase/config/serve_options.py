"""The options of `inphase serve`."""

from dataclasses import dataclass
from typing import Any

from inphase.config.options import DecodingOptions, ModelOptions
from inphase.config.schema import option, option_of
from inphase.config.text_options import TextOptions

KEY_VARIABLE = "INPHASE_API_KEY"
USUAL_CONTEXT = 32768


@dataclass(frozen=True)
class ServeOptions(DecodingOptions, ModelOptions):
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
    chat_template: str | None = option(
        "A Jinja template to use instead of the model's.", None, kind="path", metavar="FILE"
    )
    chat_template_kwargs: dict[str, Any] | None = option(  # noqa: RUF009  (it makes a field)
        "Variables for the template, which a request may override.", None
    )
