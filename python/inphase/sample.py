"""What rewards and hooks are given. The fields are slime's."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


@dataclass(kw_only=True)
class Sample:
    """One reply to one row."""

    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    prompt: str | list[dict[str, Any]] = ""
    response: str = ""  # without the stop token; empty if the model has no tokenizer
    label: Any = None
    tokens: list[int] = field(default_factory=list)  # the prompt's, then the reply's
    response_length: int = 0  # how many are the reply's, the stop token included
    truncated: bool = False  # the reply ran into its length limit
    metadata: dict[str, Any] = field(default_factory=dict)

    # These tell samples apart, or follow from the rest, so comparisons leave them out.
    index: int | None = field(default=None, compare=False)
    group_index: int | None = field(default=None, compare=False)
    rollout_id: int | None = field(default=None, compare=False)  # shared by an episode's segments
    status: Status = field(default=Status.PENDING, compare=False)
    weight_versions: list[str] = field(default_factory=list, compare=False)
    rollout_log_probs: list[float] | None = field(default=None, compare=False)

    # For graders. With None, they go by `prompt` and by `truncated`.
    starts_in_thought: bool | None = field(default=None, compare=False)  # the prompt opened one
    ends_mid_turn: bool | None = field(default=None, compare=False)

    reward: Any = None
    loss_mask: list[int] | None = None  # for each of the reply's tokens; None trains all
    remove_sample: bool = False
    teacher_log_probs: list[float] | None = None

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else sum(self.loss_mask)

    def reward_under(self, key: str | None) -> Any:
        return self.reward[key] if key and isinstance(self.reward, dict) else self.reward
