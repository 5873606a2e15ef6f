"""The grammar of a whole reply: any thought, which is free, and then what was asked for."""

from inphase.hf.grammars import Grammar, Grammars

_THINK, _END_THINK = "<think>", "</think>"
_HARMONY_START = "<|start|>assistant"


def reply_grammar(
    grammars: Grammars, prompt: str, answer: str | None, calls: str = "", is_chat: bool = True
) -> Grammar:
    """`answer` is a rule's body. `calls` defines the rule `calls`, which may take its place."""
    rules = [calls] if calls else []
    choices = ["calls"] if calls else []
    is_harmony = is_chat and prompt.endswith(_HARMONY_START)
    if answer is not None:
        header = grammars.literal("<|channel|>final<|message|>") if is_harmony else ""
        rules.append(f"answer: {answer}")
        choices.append(f"{header} answer")
    thought = ""
    if is_harmony:
        rules.append(grammars.text_through("thought", "<|end|>"))
        opening = grammars.literal("<|channel|>analysis<|message|>")
        thought = f"({opening} thought {grammars.literal(_HARMONY_START)})?"
    elif is_chat and (opens_thought(prompt) or _may_think(grammars, prompt)):
        rules.append(grammars.text_through("thought", _END_THINK))
        thought = r'thought "\n"? "\n"?'
        thought = thought if opens_thought(prompt) else f"({grammars.literal(_THINK)} {thought})?"
    start = f"start: {thought} ({' | '.join(choices)})"
    return grammars.checked("\n".join([start, *rules]))


def opens_thought(prompt: str) -> bool:
    """Whether the prompt leaves the model within a thought."""
    return prompt.rstrip().endswith(_THINK)


def _may_think(grammars: Grammars, prompt: str) -> bool:
    """Qwen3 opens its thought itself, unless the prompt ends in an empty one."""
    template = grammars.tokenizer.chat_template() or ""
    return _END_THINK in template and not prompt.rstrip().endswith(_END_THINK)
