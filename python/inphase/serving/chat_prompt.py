"""The text that a chat request asks the model to go on from."""

from typing import Any

from inphase.data import chats
from inphase.data.encoder import Encoder
from inphase.files import Record
from inphase.hf.grammars import Grammar
from inphase.hf.reply_grammar import opens_thought, reply_grammar
from inphase.hf.template import Tools
from inphase.runtime.messages import brief
from inphase.serving.call_grammar import call_rules
from inphase.serving.chat_images import ChatImages
from inphase.serving.requests import Fields, Refusal, Served
from inphase.serving.strict_tools import check_schemas
from inphase.serving.structured import answer_rule

# These ask for no thought, or set no bound to it.
_UNBOUNDED = (None, "none", "medium", "high", "xhigh", "max")


class ChatPrompt:
    def __init__(self, fields: Fields, encoder: Encoder, images: ChatImages) -> None:
        record = Record("the request", {"messages": None} | fields.values)
        messages = chats.messages(record, "messages")
        self.images = images.take(messages)
        self.tools = _tools_of(fields, chats.take_tools(record, messages))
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
        if effort not in _UNBOUNDED and self.text == render(documents | _thinking("high")):
            raise Refusal(
                f"reasoning_effort cannot be {brief(effort)}: this chat template only switches "
                "thinking on or off"
            )
        begun = messages[-1]["content"] if continues else ""
        is_open = begun.lstrip().startswith("<think>") and "</think>" not in begun
        self.is_thinking = is_open or opens_thought(self.text)
        if effort == "none" and self.is_thinking:
            raise Refusal('reasoning_effort cannot be "none": this chat template opens a thought')
        self._fields, self._encoder = fields, encoder
        self._variables = _thinking(effort) | variables
        self._is_new_turn = asks

    def grammar(self, served: Served) -> Grammar | None:
        """With tools that it may call, a structured answer can also be a call."""
        answer, choice = answer_rule(self._fields), self._fields.values.get("tool_choice", "auto")
        is_forced = choice not in ("auto", "none")
        if answer is None and not is_forced:
            return None
        calls = ""
        if self.tools:
            name = _forced_name(choice)
            functions = [{"strict": each.get("strict")} | each["function"] for each in self.tools]
            functions = [each for each in functions if name in (None, each["name"])]
            may_repeat = name is None and self._fields.get("parallel_tool_calls", bool, True)
            calls = call_rules(
                served.grammars, self._encoder, self._variables, functions, may_repeat
            )
        # Of a turn that the client has begun, only an open thought is left free.
        prompt = "<think>" if self.is_thinking else self.text
        is_chat = self._is_new_turn or self.is_thinking
        return reply_grammar(served.grammars, prompt, None if is_forced else answer, calls, is_chat)


def _forced_name(choice: object) -> str | None:
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _thinking(effort: str | None) -> dict[str, Any]:
    """The variables that SGLang sets for an effort."""
    if effort is None:
        return {}
    thinks = effort != "none"
    switches = {"enable_thinking": thinks, "thinking": thinks}
    return switches | {"reasoning_effort": effort} if thinks else switches


def _tools_of(fields: Fields, of_messages: list[dict[str, Any]]) -> Tools:
    tools = fields.get("tools", list, [])
    if not all(isinstance(tool, dict) for tool in tools):
        fields.refuse("tools", "a list of objects")
    if any(tool.get("type") not in (None, "function") for tool in tools):
        fields.refuse("tools", 'of the type "function"')
    wrapped = chats.wrapped_tools(tools) or []
    wrapped += [tool for tool in of_messages if tool not in wrapped]
    if not all(
        isinstance(each["function"], dict) and "name" in each["function"] for each in wrapped
    ):
        fields.refuse("tools", "functions, each with a name")
    check_schemas(wrapped)
    choice = fields.values.get("tool_choice", "auto")
    name = _forced_name(choice)
    if name is None and choice not in ("auto", "none", "required"):
        fields.refuse("tool_choice", '"auto", "none", "required", or a function by its name')
    if choice == "required" and not wrapped:
        raise Refusal('tool_choice "required" needs tools')
    if name is not None and all(each["function"]["name"] != name for each in wrapped):
        raise Refusal(f"tool_choice names {brief(name)}, which is not among the tools")
    return wrapped if wrapped and choice != "none" else None
