"""What data sets call the fields of a row."""

import re
from collections.abc import Iterable

# Of the names in each list, the first that a row has is the one that counts.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", *CHATS, "instruction", "question", "problem", "query", "input")
SHORT_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer")
FULL_ANSWERS = ("completion", "response", "output", "solution")
OTHERS = (
    *("input_ids", "loss_mask", "label", "max_new_tokens", "metadata", "tools"),
    *("system", "history", "reward_model", "extra_info", "data_source"),
)
KNOWN = frozenset((*PROMPTS, *SHORT_ANSWERS, *FULL_ANSWERS, *OTHERS))


def folded(name: str) -> str:
    """`Input IDs` is `input_ids`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def names_a_prompt(names: Iterable[str], prompt_key: str) -> bool:
    wanted = {*PROMPTS, "input_ids", folded(prompt_key), folded(prompt_key).partition(".")[0]}
    return not wanted.isdisjoint(map(folded, names))
