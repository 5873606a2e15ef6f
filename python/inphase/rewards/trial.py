"""For a dry run: what the reward makes of a row's label as the reply, and of an empty reply."""

import json
import queue
from contextlib import closing, suppress

from inphase import _engine
from inphase.config.rl_options import EpisodeOptions
from inphase.data.fields import label_text
from inphase.rewards.outcome import Outcome
from inphase.rewards.reward import Reward
from inphase.rewards.sample_maker import SampleMaker
from inphase.runtime import background
from inphase.runtime.messages import brief, printable
from inphase.runtime.redaction import redacted
from inphase.sample import Sample

_MOMENT = 0.02  # seconds


def reward_trial(
    reward: Reward, maker: SampleMaker, options: EpisodeOptions, stop_tokens: list[int]
) -> str:
    example = maker.data.examples[0]
    if reward.models:
        return f"The reward {reward.name} is not tried, since that would load a reward model."
    texts = {"an empty reply": ""}
    if example.label is not None and maker.tokenizer is not None:
        label = label_text(example.label)
        label = json.dumps(example.label, default=repr) if label is None else label
        texts = {f"the label as the reply, {brief(label)}": label} | texts
    is_chat = bool(options.environment or options.agent)
    samples = [
        _sample(maker, n, text, stop_tokens[:1], is_chat) for n, text in enumerate(texts.values())
    ]
    with closing(reward):
        outcomes = _outcomes(reward, samples)

    lines = [f"The reward {reward.name}, for {example.place}:"]
    lines += [f"  {name}: {_shown(each)}" for name, each in zip(texts, outcomes, strict=True)]
    if any(each.failure for each in outcomes):
        lines.append("In a run, a reply on which it fails is left out, and too many end the run.")
        if options.episode_options:
            lines.append("Here no episode was played, so what one adds to a sample is missing.")
    elif len(outcomes) == 2 and outcomes[0].number <= outcomes[1].number:
        lines.append(
            "The label earns no more than nothing. That is in order if the reward wants a format, "
            "such as \\boxed{}, or does not compare with the label."
        )
    return "\n".join(map(printable, lines))


def _sample(maker: SampleMaker, member: int, text: str, ending: list[int], is_chat: bool) -> Sample:
    row = maker.data.examples[0].row
    sample = maker.blank(_engine.Group(0, 0, row.tokens, row.max_new_tokens), member)
    reply = (maker.tokenizer.encode(text) if maker.tokenizer else []) + ending
    sample.response, sample.tokens, sample.response_length = text, row.tokens + reply, len(reply)
    sample.status, sample.starts_in_thought = Sample.Status.COMPLETED, False
    sample.rollout_log_probs, sample.weight_versions = [0.0] * len(reply), ["0"]
    if is_chat:
        prompt = sample.prompt
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        sample.metadata["messages"] = [*asked, {"role": "assistant", "content": text}]
    return sample


def _outcomes(reward: Reward, samples: list[Sample]) -> list[Outcome]:
    """A plain function is called on this thread, as in a run."""
    outcomes = background.start(reward.score(samples))
    while not outcomes.done():
        with suppress(queue.Empty):
            reward.inbox.get(timeout=_MOMENT)()
    return outcomes.result()


def _shown(outcome: Outcome) -> str:
    if outcome.failure:
        return f"none, as {outcome.culprit or 'it'} {redacted(outcome.failure).rstrip(',')}"
    parts = ", ".join(f"{name} {number:g}" for name, number in outcome.numbers.items())
    return f"{outcome.number:g} ({parts})" if parts else f"{outcome.number:g}"
