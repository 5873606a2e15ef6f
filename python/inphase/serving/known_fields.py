"""The fields that a request may have. Any other is refused, since it might change the answer."""

from typing import Any

# They label, route or schedule a request, and leave its answer as it is.
_LABELS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "extra_key"),
    *("priority", "stream_interval", "session_id", "conversation_id", "routing_key"),
    *("custom_labels", "log_metrics", "no_logs", "routed_experts_start_len"),
}
_SAMPLING = {"temperature", "top_p", "top_k", "stop", "stop_token_ids", "ignore_eos"}
STEERING = ("logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "min_p")
STRUCTURED = (
    *("response_format", "json_schema", "regex", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice"),
)
_SAMPLING |= {*STEERING, *STRUCTURED}
# Spaces between special tokens concern only tokenizers that have no tokenizer.json.
_DECODING = {"skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens"}
_OPENAI = {
    *("model", "max_tokens", "n", "seed", "logprobs", "stream", "stream_options"),
    *("rid", "request_id", "include_stop_str_in_output", "add_special_tokens", "return_token_ids"),
}

COMPLETION = frozenset({"prompt", "echo"} | _OPENAI | _SAMPLING | _DECODING | _LABELS)
CHAT = (COMPLETION - {"prompt", "echo"}) | {
    *("messages", "max_completion_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs", "documents"),
    *("reasoning_effort", "separate_reasoning", "include_reasoning", "top_logprobs"),
}
STREAM_OPTIONS = frozenset({"include_usage", "continuous_usage_stats", "include_obfuscation"})
GENERATE = frozenset(_LABELS) | {
    *("text", "input_ids", "sampling_params", "stream", "rid"),
    *("return_logprob", "logprob_start_len", "return_text_in_logprobs", "top_logprobs_num"),
}
SAMPLING_PARAMS = frozenset(
    {"max_new_tokens", "sampling_seed", "stream_interval"} | _SAMPLING | _DECODING
)

# Clients send these even when they ask for nothing, and then with this value.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), 0),
    **dict.fromkeys(("min_new_tokens", "top_logprobs", "top_logprobs_num"), 0),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of", "n"), 1),
    **dict.fromkeys(("echo", "use_beam_search", "background", "require_reasoning"), False),
    "routed_experts_prompt_start": 0,
    "use_audio_in_video": False,
    "include_internal_content": False,
    "stream_reasoning": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "function_call": "none",
    "verbosity": "medium",
}
