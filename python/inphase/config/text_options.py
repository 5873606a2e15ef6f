"""The options that say how rows are read and turned into tokens."""

# ruff: noqa: RUF009  (`option` makes a dataclass field, not a shared default)

from dataclasses import dataclass
from typing import Any

from inphase.config.schema import Derived, option


@dataclass(frozen=True)
class TextOptions:
    """Rows and chat."""

    prompt_key: str = option(
        "The field that holds a row's prompt; `a.b` is `b` within `a`. "
        "Left as it is, the other usual names are recognised too.",
        "prompt",
        metavar="FIELD",
    )
    label_key: str = option(
        "The field that holds a row's answer, likewise.", "label", metavar="FIELD"
    )
    metadata_key: str = option(
        "The field that holds a row's metadata.", "metadata", metavar="FIELD"
    )
    tool_key: str = option("The field that holds a row's tools.", "tools", metavar="FIELD")
    image_key: str = option("The field that holds a row's images.", "images", metavar="FIELD")
    system_prompt: str | None = option("A system turn for every chat that has none.", None)
    apply_chat_template: bool = option(
        "Make a string prompt the user's turn of a chat, if there is a template.", True
    )
    add_bos: bool = option(
        "Give a prompt that no template renders the tokenizer's opening token, if it lacks one.",
        True,
    )
    chat_template: str | None = option(
        "A Jinja template to use instead of the model's.", None, kind="path", metavar="FILE"
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        'Variables for the template, such as `{"enable_thinking": false}`.', None
    )
    max_prompt_tokens: int | None = option(
        "Most tokens in a prompt to be answered. Longer ones are counted and left out.",
        None,
        at_least=1,
    )
    max_length: int | None = option(
        "Most tokens in a prompt and its reply together. Longer rows are counted and left out.",
        Derived("the model's context", lambda _: None),
        at_least=2,
    )
    vision: str = option(
        "The vision tower. auto loads it, frozen, only if the rows have images; "
        "frozen always does, as for an environment's screenshots; train makes it learn too.",
        "auto",
        choices=("auto", "frozen", "train"),
    )
    max_image_pixels: int | None = option(
        "Scale larger images down to this area. A token stands for 32x32 pixels.",
        Derived("the model's", lambda _: None),
        at_least=1,
        at_most=2**30,
    )
    min_image_pixels: int | None = option(
        "Scale smaller images up to this area.",
        Derived("the model's", lambda _: None),
        at_least=1,
        at_most=2**30,
    )
    fetch_image_urls: bool = option("Download the images that rows name by an HTTP URL.", False)
