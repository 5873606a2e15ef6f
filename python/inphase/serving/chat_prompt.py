"""The text that a chat request asks the model to go on from."""

from typing import Any

from inphase import chats
from inphase.encoder import Encoder
from inphase.files import Record
from inphase.serving.reply_parts import opens_thought
from inphase.serving.requests import Fields, Refusal
from inphase.template import Tools


class ChatPrompt:
    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        self.tools = _tools_of(fields)
        record = Record("the request", {"messages": None} | fields.values)
        messages = chats.messages(record, "messages")
        variables = dict(fields.get("chat_template_kwargs", dict, {}))
        if taken := variables.keys() & {"messages", "tools"}:
            raise Refusal(f"{min(taken)} belongs in the request, not in chat_template_kwargs")
        # As in transformers, these two may come among the template's variables.
        switches = Fields(variables | fields.values)
        is_prefix = messages[-1].get("prefix") is True
        continues = switches.get("continue_final_message", bool, is_prefix)
        asks = switches.get("add_generation_prompt", bool, not continues)
        if asks and continues:
            raise Refusal("continue_final_message and add_generation_prompt exclude each other")

        def render(more: dict[str, Any]) -> str:
            return encoder.render_chat(messages, self.tools, more | variables, asks, continues)

        documents = {"documents": given} if (given := fields.get("documents", list)) else {}
        effort = fields.get("reasoning_effort", str)
        self.text = render(documents | _thinking(effort))
        if documents and self.text == render(_thinking(effort)):
            raise Refusal("the chat template does not write documents; put them in a message")
        if effort not in (None, "none") and self.text == render(documents | _thinking("none")):
            raise Refusal(
                "reasoning_effort has no effect with this chat template and its variables"
            )
        begun = messages[-1]["content"] if continues else ""
        is_open = begun.lstrip().startswith("<think>") and "</think>" not in begun
        self.is_thinking = is_open or opens_thought(self.text)
        if effort == "none" and self.is_thinking:
            raise Refusal('reasoning_effort cannot be "none": this chat template opens a thought')


def _thinking(effort: str | None) -> dict[str, Any]:
    """The variables that SGLang sets for an effort."""
    if effort is None:
        return {}
    thinks = effort != "none"
    switches = {"enable_thinking": thinks, "thinking": thinks}
    return switches | {"reasoning_effort": effort} if thinks else switches


def _tools_of(fields: Fields) -> Tools:
    tools = fields.get("tools", list, [])
    if not all(isinstance(tool, dict) for tool in tools):
        fields.refuse("tools", "a list of objects")
    wrapped = chats.wrapped_tools(tools) or []
    if not all(
        isinstance(each["function"], dict) and "name" in each["function"] for each in wrapped
    ):
        fields.refuse("tools", "functions, each with a name")
    choice = fields.values.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise Refusal('tool_choice must be "auto" or "none": the sampler cannot force a call')
    return wrapped if wrapped and choice == "auto" else None
