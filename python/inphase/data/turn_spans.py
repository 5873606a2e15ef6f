"""Renders a chat for SFT: where each trained turn lies, and that none of its text is lost."""

import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix

from inphase._engine import InputError
from inphase.data.dialect import QUESTION, REPLY, Dialect, turn
from inphase.data.thoughts import END_THINK, THINK, has_reasoning, inlined, keyed, said_once
from inphase.data.turn_weights import RANGE_KEYS, Ranges, weight_of
from inphase.hf.template import REASONING_KEYS, Message, Tools

_WORD = re.compile(r"\w+", re.ASCII)  # no template escapes these


class TargetWriter:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def write(self, chat: list[Message], tools: Tools, turns: Sequence[int]) -> tuple[str, Ranges]:
        """The chat's text, and the ranges of it that the given turns train, with their weights.

        Templates are made for showing a model its past, so many cut reasoning out of a turn. The
        turns that lose theirs are written as the model would have written them.
        """
        dialect = self._dialect
        chat = self.prepared(chat, turns)
        text = dialect.render(chat, tools)
        spans = {index: self._span(text, chat, tools, index) for index in turns}
        lossy = [i for i, (start, end) in spans.items() if _lost_part(chat[i], text[start:end])]
        if any(map(has_reasoning, (chat[index] for index in lossy))):
            text, spans = self._written_out(chat, tools, turns, lossy)
        ranges: Ranges = []
        for index, (start, end) in spans.items():
            if part := _lost_part(chat[index], text[start:end]):
                raise InputError(
                    f"the chat template drops {part} from message {index + 1}, which is trained; "
                    "change the message, or give another template by --chat-template"
                )
            body_end = start + len(text[start:end].removesuffix(dialect.closing))
            ranges += _weighted(chat[index], text, start, body_end, index)
            ranges.append((body_end, end, weight_of(chat[index])))
        return text, _joined(ranges)

    def prepared(self, chat: list[Message], turns: Sequence[int]) -> list[Message]:
        """With reasoning where the template can write it, in one thought for each turn."""
        dialect, chat = self._dialect, list(chat)
        for index, message in enumerate(chat):
            if message["role"] != "assistant" or not has_reasoning(message):
                continue
            message = said_once(message)
            if dialect.reasoning_key is None:
                chat[index] = inlined(message) if index in turns else message
            else:
                chat[index] = keyed(message) if dialect.doubles_thoughts else message
        return chat

    def _written_out(
        self, chat: list[Message], tools: Tools, turns: Sequence[int], lossy: list[int]
    ) -> tuple[str, dict[int, tuple[int, int]]]:
        """The template gets a marker for each lossy turn's text, which is put in afterwards."""
        marked = list(chat)
        for index in lossy:
            kept = {key: x for key, x in chat[index].items() if key not in REASONING_KEYS}
            marked[index] = kept | {"content": QUESTION}
        text = self._dialect.render(marked, tools)
        found = [(index, self._span(text, marked, tools, index)) for index in turns]
        written, spans, reached = "", {}, 0
        for index, (start, end) in found:
            written += text[reached:start]
            reply, reached = text[start:end], end
            if index in lossy and QUESTION in reply:
                own = inlined(chat[index])["content"]
                written, own = self._opened(written, own, marked[:index], tools)
                reply = own + reply.partition(QUESTION)[2]
            spans[index] = len(written), len(written) + len(reply)
            written += reply
        return written + text[reached:], spans

    def _opened(
        self, before: str, reply: str, earlier: list[Message], tools: Tools
    ) -> tuple[str, str]:
        """The text before a reply as it is when the model is asked, and what the model adds."""
        asked = self._dialect.render(earlier, tools, asks=True)
        if asked.rstrip().endswith(END_THINK):
            raise InputError(
                "it has reasoning, but the chat template has thinking switched off; switch it on "
                'by --chat-template-kwargs, as in {"enable_thinking": true} or {"thinking": true}'
            )
        if not asked.rstrip().endswith(THINK):
            return before, reply
        opening = asked[asked.rindex(THINK) :]
        if not before.endswith(opening):
            before = re.sub(r"(<think>\s*)?(</think>\s*)?\Z", "", before, count=1) + opening
        return before, reply.lstrip().removeprefix(THINK).lstrip("\n")

    def _span(self, text: str, chat: list[Message], tools: Tools, index: int) -> tuple[int, int]:
        """How a turn is rendered depends on its neighbours: Qwen drops reasoning before the last
        question, and joins consecutive tool results. So the turn is swapped for a marker, to see
        what stays the same.
        """
        role = chat[index]["role"]
        swapped = [*chat[:index], turn(role, REPLY), *chat[index + 1 :]]
        before, marker, after = self._dialect.attempt(swapped, tools).partition(REPLY)
        start = None
        if role == "assistant":
            start = self._start(text, before, chat[:index], tools)
        elif marker and text.startswith(before):
            start = len(before)
        if start is None:
            raise InputError(f"cannot find where the chat template starts message {index + 1}")
        # The token that closes the turn is trained too, or the model would never stop.
        rest = after.removeprefix(self._dialect.closing)
        if rest == after:
            rest = self._dialect.template.end_of_turn.sub("", after, count=1)
        has_results = index + 1 < len(chat) and chat[index + 1]["role"] == "tool"
        if marker and text.endswith(rest) and (self._has_own_results or not has_results):
            return start, len(text) - len(rest)
        alone = self._dialect.attempt(chat[: index + 1], tools).rstrip()
        if len(alone) > start and text.startswith(alone):
            return start, len(alone)
        raise InputError(f"cannot find where the chat template ends message {index + 1}")

    def _start(self, text: str, before: str, earlier: list[Message], tools: Tools) -> int | None:
        """After the generation prompt, or as much of it as the turn begins with."""
        header, generation_prompt, gaps = self._openings
        opening = before.rfind(header) if header else -1
        is_near = opening >= 0 and before[opening + len(header) :] in gaps
        if is_near and text.startswith(before[:opening] + header):
            closed = header + END_THINK  # as DeepSeek's asks for a reply with no thought
            given = (generation_prompt, *([] if header.endswith(THINK) else [closed]), header)
            return opening + len(next(each for each in given if text.startswith(each, opening)))
        asked = self._dialect.attempt(earlier, tools, asks=True)
        is_open = asked != self._dialect.attempt(earlier, tools)
        if asked and text.startswith(asked) and (is_open or before):
            return len(asked)
        if not before:
            return None
        shared = commonprefix([text, before])  # noqa: RUF071  (by characters, as is meant)
        return len(re.sub(r"(<think>\s*(</think>\s*)?|<[^<>]*)\Z", "", shared))

    @cached_property
    def _openings(self) -> tuple[str, str, set[str]]:
        """How every assistant turn begins, how one begins when the model is asked for it, and what
        may lie between the first and a turn's text. Qwen3.5's second goes on to open a thought.
        """
        render = self._dialect.attempt
        question = [turn("user", QUESTION)]
        plain, asked = render(question), render(question, asks=True)
        generation_prompt = asked.removeprefix(plain) if asked.startswith(plain) else ""
        chat = [*question, turn("assistant", REPLY), turn("user", "And?")]
        past, last = (
            render(each).partition(QUESTION)[2].partition(REPLY)[0] for each in (chat, chat[:2])
        )
        header = generation_prompt
        while header not in past:
            header = header[:-1]
        if header != generation_prompt:  # <think> and </think> share their first character
            header = re.sub(r"<[^<>]*\Z", "", header)
        gaps = {each.rpartition(header)[2] for each in (past, last)} if header else set()
        return header, generation_prompt, gaps

    @cached_property
    def _has_own_results(self) -> bool:
        """Whether a tool's result is written in the same way after a turn with no call."""
        chat = [turn("user", "Q"), turn("assistant", "A"), turn("tool", REPLY)]
        return REPLY in self._dialect.attempt(chat)


def _lost_part(message: Message, written: str) -> str | None:
    """Templates may trim a text, or respell the tags of its thought."""
    *thoughts, answer = message["content"].split(END_THINK)
    thoughts = [*"".join(thoughts[:1]).split(THINK), *thoughts[1:]]
    if not _holds(written, answer.split(THINK)):
        return "the text"
    reasoning = [message.get("reasoning_content", ""), *thoughts]
    if not all(_holds(written, [each, *answer.split(THINK)]) for each in reasoning if each):
        return "the reasoning"
    functions = [call["function"] for call in message.get("tool_calls", ())]
    names = [word for each in functions for word in _WORD.findall(each["name"])]
    if not _holds(written, names):
        return "a tool call"
    for arguments in (each["arguments"] for each in functions):
        pairs = arguments.items() if isinstance(arguments, dict) else [("", arguments)]
        texts = (f"{key} {value}" if isinstance(value, str) else key for key, value in pairs)
        if not all(_holds(written, _WORD.findall(text)) for text in texts):
            return "a tool call's arguments"
    return None


def _holds(text: str, pieces: list[str]) -> bool:
    """In their order, and apart from the white space between words."""
    for words in (pieces, [word for piece in pieces for word in piece.split()]):
        reached = 0
        for word in map(str.strip, words):
            if (reached := text.find(word, reached)) < 0:
                break
            reached += len(word)
        else:
            return True
    return False


def _joined(ranges: Ranges) -> Ranges:
    joined: Ranges = []
    for start, end, weight in ranges:
        if joined and joined[-1][1:] == (start, weight):
            joined[-1] = joined[-1][0], end, weight
        elif start < end:
            joined.append((start, end, weight))
    return joined


def _weighted(message: Message, text: str, start: int, end: int, index: int) -> Ranges:
    weight = weight_of(message)
    parts: Ranges = []
    reached = end
    for text_key, key in RANGE_KEYS.items():  # from the turn's end to its start
        whole = message.get(text_key, "")
        if not whole.strip() or not any(message.get(each) for each in RANGE_KEYS.values()):
            continue
        # The start of a thought may lie in the generation prompt, before the turn's own text.
        stripped = whole.strip().removeprefix(THINK).lstrip()
        at = text.rfind(stripped, start, reached)
        if text_key == "content" and "tool_calls" in message:  # their arguments may repeat it
            at = text.find(stripped, start + text[start:end].find(END_THINK) + 1) if at >= 0 else at
        if at < 0 and message.get(key) and (text_key == "content" or END_THINK in text[start:end]):
            raise InputError(
                f"the chat template rewrites message {index + 1}, so its weighted parts cannot be "
                'found; give its reasoning as "reasoning_content"'
            )
        if at >= 0:
            shift, last, reached = at - whole.find(stripped), at + len(stripped), at
            ranges = [(a + shift, b + shift, factor) for a, b, factor in message.get(key, ())]
            parts = [(max(a, at), min(b, last), factor) for a, b, factor in ranges] + parts
    if message.get("is_prefilled") and parts:
        start = max(start, next((last for _, last, factor in parts if not factor), 0))
    filled: Ranges = []
    for first, last, factor in parts:
        if last > max(first, start):
            filled += [(start, first, weight), (max(first, start), last, factor)]
            start = last
    return [*filled, (start, end, weight)]
