"""What transformers computes on the CPU, and how far the engine is from it."""

import torch
import transformers
from engine_models import NGRAM_TABLE


def load_oracle(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"]
    # V4 keeps its norms in float32, whose results its own bfloat16 layers then refuse.
    return model.to(dtype) if model.config.model_type == "deepseek_v4" else model


def linear_layers(oracle):
    """By their whole names, since peft takes "all-linear" to mean the routed experts too."""
    plain = [name for name, module in oracle.named_modules() if type(module) is torch.nn.Linear]
    return [name for name in plain if name != "lm_head"]


def adapter_gradients(oracle, loss):
    """The gradients of a peft model's factors, in the engine's names and layout."""
    named = {name: x for name, x in oracle.named_parameters() if x.requires_grad}
    found = {}
    for name, gradient in zip(
        named, torch.autograd.grad(loss, [*named.values()], allow_unused=True), strict=True
    ):
        module, factor, _, _ = name.rsplit(".", 3)
        wrapper = oracle.get_submodule(module)
        if gradient is not None and hasattr(wrapper, "parameter_name"):
            module = f"{module.removesuffix('.base_layer')}.{wrapper.parameter_name}"
            if factor == "lora_B":
                gradient = torch.cat(gradient.unflatten(1, (-1, wrapper.num_experts)).unbind(2))
        if gradient is not None:
            found[f"{module.removeprefix('base_model.model.')}.{factor}.weight"] = gradient
    return found


def next_token_logits(oracle, sequences):
    """For each sequence, [length - 1, vocabulary]. Each has its own row, padded on the right."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(s) for s in sequences], batch_first=True)
    logits = oracle(input_ids=ids, use_cache=False).logits.double()
    return [row[: len(s) - 1] for row, s in zip(logits.unbind(), sequences, strict=True)]


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0):
    """Log-probabilities over the vocabulary, after transformers' own filters."""
    scores = logits / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return scores.log_softmax(-1)


def pick(logprobs, tokens):
    return logprobs.gather(1, torch.tensor(tokens, dtype=torch.long)[:, None])[:, 0]


def sequence_logprobs(oracle, sequences):
    logits = next_token_logits(oracle, sequences)
    return [pick(distribution(rows), s[1:]) for rows, s in zip(logits, sequences, strict=True)]


@torch.no_grad()
def reply_logprobs(oracle, prompts, replies, **filters):
    """Of all the replies' tokens, end to end. `replies` has equally many for each prompt."""
    group_size = len(replies) // len(prompts)
    sequences = [prompts[n // group_size] + reply.tokens for n, reply in enumerate(replies)]
    return torch.cat(
        [
            pick(distribution(logits[-len(reply.tokens) :], **filters), reply.tokens)
            for logits, reply in zip(next_token_logits(oracle, sequences), replies, strict=True)
        ]
    )


def mean_loss_and_gradients(oracle, sequences, masks=None):
    """All log-probs end to end, the mean loss over the targets, and its gradient by name."""
    logprobs = torch.cat(sequence_logprobs(oracle, sequences))
    targets = logprobs if masks is None else logprobs[joined(mask[1:] for mask in masks) > 0]
    loss = -targets.mean()
    return logprobs.detach(), loss.item(), gradients_of(loss, oracle)


def gradients_of(loss, oracle):
    """Of all but indexers and n-gram tables. Experts are stacked into one matrix, as ours are."""
    names, parameters = zip(*oracle.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)

    def stacked(experts):
        return (experts.mT if oracle.config.model_type == "gpt_oss" else experts).flatten(0, 1)

    return {
        name: stacked(gradient) if ".experts." in name and gradient.dim() == 3 else gradient
        for name, gradient in zip(names, gradients, strict=True)
        if ".indexer." not in name and not name.endswith(NGRAM_TABLE)
    }


def joined(lists):
    return torch.tensor([value for values in lists for value in values], dtype=torch.double)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    gap = (actual.cpu().double() - expected.cpu().double()).norm()
    return 0.0 if gap == 0 else (gap / expected.double().norm()).item()


@torch.no_grad()
def assert_same_logprobs(model, oracle, sequences):
    expected = torch.cat(sequence_logprobs(oracle, sequences))
    torch.testing.assert_close(joined(model.logprobs(sequences)), expected, rtol=1e-4, atol=0)


def assert_all_close(actual, expected, tolerance):
    """Compares two sets of named tensors, each tensor relative to its own norm."""
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bytes_of(actual[name]), bytes_of(tensor)), name


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8)


def assert_as_good(actual, rounded, exact):
    assert relative_error(actual, exact) <= 2 * relative_error(rounded, exact)
    # One wrong token among thousands hardly moves a norm.
    assert (actual - exact).abs().max() <= 2 * (rounded - exact).abs().max()


def assert_gradients_as_good(actual, rounded, exact):
    """Tensors of a few numbers are judged together, since one's error is mostly luck."""
    assert actual.keys() == exact.keys()
    few = [name for name in exact if exact[name].numel() < 16]
    ratios = {}
    for names in [[name] for name in exact if name not in few] + ([few] if few else []):
        ours, theirs, truth = (
            torch.cat([gradients[name].cpu().flatten() for name in names])
            for gradients in (actual, rounded, exact)
        )
        ratios[" ".join(names)] = relative_error(ours, truth) / relative_error(theirs, truth)
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 2} == {}
