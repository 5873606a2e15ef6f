"""Episodes that are chats: with an environment, or by an agent that calls a URL."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from inphase import libraries
from inphase._engine import InputError
from inphase.config.rl_options import EpisodeOptions
from inphase.data.encoder import Encoder
from inphase.files.image_sources import Access, inner_source, is_image_part
from inphase.hf.template import Message
from inphase.rewards.user_code import is_async, load_function, located, name_of, takes
from inphase.rollout.episodes.episode import Episode
from inphase.rollout.episodes.transcript import Transcript
from inphase.runtime import background
from inphase.runtime.messages import brief
from inphase.runtime.time_limits import Overdue, within
from inphase.sample import Sample
from inphase.serving.requests import Refusal, Served

if TYPE_CHECKING:
    from inphase.rollout.episodes.recorder import Recorder

_OF_EACH_TURN = ("tool_choice", "response_format", "regex")  # an environment's attributes


async def _call(function: Callable[..., Any], *arguments: object) -> Any:
    """A plain function gets a thread, so that it holds up no other episode."""
    if is_async(function):
        with background.ordinary_errors():
            return await function(*arguments)
    result = await background.in_thread(lambda: function(*arguments))
    return await result if inspect.isawaitable(result) else result


class ChatRunner(ABC):
    option: str
    parameters: tuple[str, ...]

    def __init__(
        self,
        choice: str | Callable[..., object],
        served: Served,
        encoder: Encoder,
        options: EpisodeOptions,
    ) -> None:
        self.title = f"{self.option} {name_of(choice)}"
        self._function = self._find(choice)
        if not takes(self._function, len(self.parameters)):
            raise InputError(f"{self.title} must take ({', '.join(self.parameters)})")
        encoder.render_chat([{"role": "user", "content": "?"}], None, {})  # it needs a template
        self._served = served
        self._encoder = encoder
        self._options = options

    async def play(self, episode: Episode) -> list[Sample]:
        """A failure costs the episode, and counts as one of the reward's."""
        transcript = Transcript(episode, self._served, self._encoder, self._options.max_turns)
        try:
            if episode.row_images:
                await background.in_thread(transcript.images.preload)
            return transcript.samples(await self._chat(transcript))
        except Exception as error:
            is_at_a_limit = transcript.is_cut_off
            return transcript.samples(None, "" if is_at_a_limit else f"raised {located(error)}")

    async def close(self) -> None:  # noqa: B027  (only some hold anything)
        pass

    def _find(self, choice: str | Callable[..., object]) -> Callable[..., Any]:
        return load_function(choice, self.option)

    @abstractmethod
    async def _chat(self, transcript: Transcript) -> object:
        """Returns the reward, if it has one."""

    async def _in_time(self, transcript: Transcript, work: Any) -> Any:
        try:
            return await within(self._options.episode_timeout, work)
        except Overdue:
            transcript.cut_off()
            return None


class EnvironmentRunner(ChatRunner):
    option, parameters = "--environment", ("sample",)

    async def _chat(self, transcript: Transcript) -> object:
        seconds = self._options.episode_timeout
        environment = await within(seconds, _call(self._function, transcript.episode.sample))
        try:
            await self._in_time(transcript, self._take_turns(transcript, environment))
            return await within(seconds, _call(getattr(environment, "reward", lambda: None)))
        finally:
            await within(seconds, _call(getattr(environment, "close", lambda: None)))

    async def _take_turns(self, transcript: Transcript, environment: Any) -> None:
        prompt = await _first_prompt(environment, transcript.episode.sample)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        if prompt is not transcript.episode.sample.prompt and _has_parts(messages):
            messages = await background.in_thread(partial(self._with_pixels, transcript, messages))
        transcript.episode.sample.prompt = prompt
        tools = getattr(environment, "tools", None)
        while True:
            asked = {name: getattr(environment, name, None) for name in _OF_EACH_TURN}
            try:
                chat = transcript.begin_turn({"messages": messages, "tools": tools} | asked)
            except Refusal:
                if transcript.is_cut_off:
                    return
                raise
            (choice,) = (await chat.whole(transcript.episode.sampler))["choices"]
            transcript.end_turn(chat)
            answer = await _call(environment.step, copy.deepcopy(choice["message"]))
            if answer is None:
                return
            added = _as_messages(answer, choice["message"])
            if _has_parts(added):
                added = await background.in_thread(partial(self._with_pixels, transcript, added))
            messages += [choice["message"], *added]

    def _with_pixels(self, transcript: Transcript, value: Any) -> Any:
        """Messages or their parts, with each image decoded."""
        if is_image_part(value) and inner_source(value) is not None:
            access = Access(fetches=self._encoder.options.fetch_image_urls)
            return {"type": "image", "image": transcript.images.open_now(value, access)}
        if isinstance(value, dict) and isinstance(value.get("content"), list):
            return value | {"content": self._with_pixels(transcript, value["content"])}
        return (
            [self._with_pixels(transcript, x) for x in value] if isinstance(value, list) else value
        )


async def _first_prompt(environment: Any, sample: Sample) -> str | list[Message]:
    own = getattr(environment, "first_prompt", None)
    own = await _call(own) if callable(own) else own
    if own is None:
        return sample.prompt
    is_chat = isinstance(own, list) and all(isinstance(message, dict) for message in own)
    if not (own and (is_chat or isinstance(own, str))):
        raise InputError(f"`first_prompt` must give a text or messages, not {brief(own)}")
    prompt: str | list[Message] = own
    return prompt


def _has_parts(messages: list[Message]) -> bool:
    return any(isinstance(message.get("content"), list) for message in messages)


def _as_messages(answer: object, asked: Message) -> list[Message]:
    """Texts and images answer the tool calls in their order, or else are the user's."""
    calls = iter(asked.get("tool_calls", []))
    messages = []
    for item in answer if isinstance(answer, list) else [answer]:
        call = next(calls, None)
        sender = {"role": "tool", "tool_call_id": call["id"]} if call else {"role": "user"}
        if (content := _as_content(item)) is not None:
            messages.append(sender | {"content": content})
        elif isinstance(item, dict):
            messages.append(item)
        else:
            kinds = "texts, images, messages or None"
            raise InputError(f"`step` must return {kinds}, not {brief(item)}")
    return messages


def _as_content(item: object) -> str | list[Message] | None:
    if isinstance(item, str):
        return item
    if is_image_part(item):
        return [item]
    # Bytes are a file's, and the rest are PIL's images.
    is_image = isinstance(item, bytes) or hasattr(item, "getexif")
    return [{"type": "image", "image": item}] if is_image else None


class AgentRunner(ChatRunner):
    option, parameters = "--agent", ("sample", "url")
    _recorder: "Recorder | None" = None

    def _find(self, choice: str | Callable[..., object]) -> Callable[..., Any]:
        of_library = libraries.AGENTS.get(choice) if isinstance(choice, str) else None
        return of_library or super()._find(choice)

    async def close(self) -> None:
        if self._recorder is not None:
            await self._recorder.close()
            self._recorder = None

    async def _chat(self, transcript: Transcript) -> object:
        from inphase.rollout.episodes.recorder import Recorder  # aiohttp is slow to import

        self._recorder = self._recorder or Recorder(self._served)
        async with self._recorder.recording(transcript) as url:
            work = _call(self._function, transcript.episode.sample, url)
            return await self._in_time(transcript, work)
