"""A chat as the ids that were really sampled, however its text would be encoded."""

import copy
from dataclasses import dataclass, field
from typing import Any

from inphase.data.encoder import Encoder
from inphase.hf.images import LazyImage, Placed
from inphase.rollout.episodes.episode import Episode
from inphase.sample import Sample
from inphase.serving.chat_images import ChatImages
from inphase.serving.known_fields import STRUCTURED
from inphase.serving.openai_api import ChatCompletion
from inphase.serving.requests import Fields, Refusal, Served


@dataclass
class _Segment:
    """Turns that each went on from the last."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    images: Placed = ()

    def begins(self, images: list[LazyImage]) -> bool:
        """Neither text nor ids tell one image from another."""
        return images[: len(self.images)] == [image for _, image in self.images]

    def extend(self, tokens: list[int], logprobs: list[float] | None = None) -> None:
        self.tokens += tokens
        self.loss_mask += [int(logprobs is not None)] * len(tokens)
        self.logprobs += logprobs or [0.0] * len(tokens)


class Transcript:
    def __init__(self, episode: Episode, served: Served, encoder: Encoder, max_turns: int) -> None:
        self.episode = episode
        self.is_cut_off = False
        self.images = ChatImages(served, encoder, episode.row_images)
        self._served = served
        self._encoder = encoder
        self._turns_left = max_turns
        self._segments: list[_Segment] = []
        self._messages: list[Any] = []
        self._last_was_truncated = False

    def cut_off(self) -> None:
        """No further turn is begun, even by code that has swallowed its cancellation."""
        self.is_cut_off, self._turns_left = True, 0

    def begin_turn(self, payload: object) -> ChatCompletion:
        fields = Fields(payload)
        if self._turns_left == 0:
            self.is_cut_off = True
            raise Refusal("the episode has reached --max-turns", code="turn_limit")
        limit = self.episode.group.max_new_tokens
        asked = fields.integer("max_completion_tokens", fields.integer("max_tokens", limit, 1), 1)
        own = fields.values | {"max_completion_tokens": min(asked, limit)}
        if not any(own.get(name) for name in STRUCTURED):  # then the run's, if it has one
            own |= {
                name: getattr(self._encoder.options, name) for name in ("regex", "response_format")
            }
        try:
            chat = ChatCompletion(self._served, self._encoder, own, self._encode, self.images)
        except Refusal as refusal:
            self.is_cut_off |= refusal.code == "context_length_exceeded"
            raise
        self._turns_left -= 1
        self._messages = list(fields.values["messages"])
        return chat

    def end_turn(self, chat: ChatCompletion) -> None:
        for answer in chat.answers:
            if not answer.finish:
                continue
            prompt = answer.request.prompt
            alike = (x for x in self._segments if chat.placed[: len(x.images)] == x.images)
            earlier = (each for each in alike if prompt[: len(each.tokens)] == each.tokens)
            segment = max(earlier, key=lambda each: len(each.tokens), default=None)
            if segment is None:
                self._segments.append(segment := _Segment())
            segment.extend(prompt[len(segment.tokens) :])
            segment.extend(answer.tokens, answer.logprobs)
            segment.images = chat.placed
            segment.text = chat.prompt_text + self._served.tokenizer.decode(answer.tokens)
            self._last_was_truncated = answer.finish == "length"
            self._messages.append(chat.message(answer))

    def samples(self, reward: object, failure: str = "") -> list[Sample]:
        """One for each segment. All show the episode's end, so that a reward judges them alike."""
        sample = self.episode.sample
        last = self._messages[-1] if self._messages else {}
        sample.response = (last.get("content") or "") if last.get("role") == "assistant" else ""
        sample.metadata = sample.metadata | {"messages": self._messages}
        sample.truncated = self.is_cut_off or self._last_was_truncated
        # The response is the last message's content, which is without its reasoning.
        sample.starts_in_thought, sample.ends_mid_turn = False, self._last_was_truncated
        sample.reward = reward
        if failure or not self._segments:
            sample.status = Sample.Status.ABORTED
            sample.metadata["failure"] = failure or "never asked the model"
        self.episode.segment_images = [self.images.load(each.images) for each in self._segments]
        return [self._sample_of(each, copy.copy(sample)) for each in self._segments] or [sample]

    def _sample_of(self, segment: _Segment, sample: Sample) -> Sample:
        first = segment.loss_mask.index(1)
        sample.tokens, sample.response_length = segment.tokens, len(segment.tokens) - first
        sample.loss_mask, sample.rollout_log_probs = (
            segment.loss_mask[first:],
            segment.logprobs[first:],
        )
        return sample

    def _encode(self, text: str, images: list[LazyImage]) -> tuple[list[int], Placed]:
        """Only what is new is encoded, so a placeholder that was sampled stays plain text. A chat
        whose history was rewritten is all new."""
        earlier = (x for x in self._segments if text.startswith(x.text) and x.begins(images))
        segment = max(earlier, key=lambda each: len(each.text), default=_Segment())
        new_ids = self._served.encode(text[len(segment.text) :])
        tokens, placed = self.images.expand(new_ids, images[len(segment.images) :])
        later = tuple((len(segment.tokens) + first, image) for first, image in placed)
        return segment.tokens + tokens, segment.images + later
