"""What data sets call the fields of a row."""

import re
from collections.abc import Iterable

# Of the names in each list, the first that a row has is the one that counts.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = (
    *("prompt", *CHATS, "instruction", "question", "problem", "query", "input"),
    *("segments", "text"),
)
SHORT_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer")
FULL_ANSWERS = ("completion", "response", "output", "solution")
OTHER_ANSWERS = ("target", "targets", "answer_key", "generation", "content")
SYSTEMS = ("system", "system_prompt", "system_message", "instructions")
TOOLS = ("tools", "functions")

# Every one of these that a row has counts.
QUESTIONS = ("question", "problem", "query")  # beside an instruction
CHOICES = ("choices", "options")
CONTEXTS = ("input", "context", "article", "passage", *CHOICES)
VARIABLES = (
    *("chat_template_kwargs", "enable_thinking"),
    *("reasoning_effort", "continue_final_message"),
)
MASKS = ("loss_mask", "completion_mask", "assistant_masks", "response_mask")
TOKEN_WEIGHTS = ("loss_weights", "loss_scale")
LABELS = ("labels", "shift_labels")
TOKEN_FIELDS = (*LABELS, "attention_mask", "position_ids", "seq_lengths", *MASKS, *TOKEN_WEIGHTS)
IMAGES = ("images", "image")
MEDIA = (*IMAGES, "videos", "video", "audios", "audio", "pixel_values")
OTHERS = (
    *("input_ids", "label", "kto_tag", "max_new_tokens", "metadata"),
    *("loss_weight", "reasoning_content"),
    *("history", "reward_model", "extra_info", "data_source"),
)
KNOWN = frozenset(PROMPTS + SHORT_ANSWERS + FULL_ANSWERS + OTHER_ANSWERS + SYSTEMS + TOOLS).union(
    CONTEXTS, VARIABLES, TOKEN_FIELDS, MEDIA, OTHERS
)


def folded(name: str) -> str:
    """`Input IDs` is `input_ids`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def names_a_prompt(names: Iterable[str], prompt_key: str) -> bool:
    wanted = {*PROMPTS, "input_ids", "chosen", folded(prompt_key)}
    wanted.add(folded(prompt_key).partition(".")[0])
    return not wanted.isdisjoint(map(folded, names))
