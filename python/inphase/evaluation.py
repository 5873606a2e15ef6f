"""Scores a model on held-out rows, during a run or on its own."""

from statistics import fmean

from inphase import _engine
from inphase.data import prompt_set, target_set
from inphase.encoder import Encoder
from inphase.files import Location, read_records
from inphase.options import EvalOptions, TrainOptions
from inphase.rewards import Reward
from inphase.sampling import sampling_options
from inphase.stopping import StopRequest


class Evaluation:
    """With a reward, it scores replies. Without one, it takes the loss on the rows' answers."""

    def __init__(
        self,
        path: str,
        encoder: Encoder,
        reward: Reward | None,
        options: TrainOptions | EvalOptions,
        temperature: float,
    ) -> None:
        self._reward = reward
        self._microbatch_tokens = options.microbatch_tokens
        self._sampling = sampling_options(options, encoder.source, temperature=temperature)
        records = read_records(path, options.prompt_key, held_out=True)
        if reward is None:
            self.data = target_set(path, records, encoder)
        else:
            self.data = prompt_set(
                path, records, encoder, options.max_new_tokens, reward.check_label
            )

    def measure(
        self, model: _engine.Model, stop: StopRequest, scores: bool = True
    ) -> dict[str, float]:
        """All ranks of a run must call this, but just one need score the replies."""
        if self._reward is None:
            return {"loss": model.loss(self.data.rows, self._microbatch_tokens)}
        replies = model.generate(self.data.rows, self._sampling, stop.is_set)
        if not scores:
            return {}
        rewards = []
        for example, reply in zip(self.data.examples, replies, strict=True):
            rewards.append(self._reward.score(example, reply))
            stop.raise_if_set()
        return {
            "reward": fmean(rewards),
            "truncated_ratio": fmean(reply.truncated for reply in replies),
            "response_len": fmean(len(reply.tokens) for reply in replies),
        }

    def as_metrics(self, results: dict[str, float], prefix: str = "eval") -> dict[str, float]:
        """slime's names: the set's own for its reward, with a suffix for the rest."""
        name = f"{prefix}/{Location.parse(self.data.name).title}"
        return {name if key == "reward" else f"{name}-{key}": x for key, x in results.items()}
