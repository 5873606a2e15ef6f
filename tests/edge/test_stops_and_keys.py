"""`--stop`, `--metadata-key` and `--tool-key`."""

import json

import inphase
import pytest
from edge_support import byte_tokenizer, user, write_rows
from inphase.hf.tokenizer import Tokenizer
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, normalizers


def test_a_reply_ends_with_the_token_that_completes_a_stop_string(cli, model_dir, sums):
    def replies(*words):
        status, out, errors = cli("generate", *words, model=model_dir, data=sums, max_new_tokens=40)
        assert status == 0, errors
        return [json.loads(line) for line in out.splitlines()]

    free, decode = replies(), byte_tokenizer().decode
    whole = "\ufffd".join(decode(reply["tokens"][:-1]) for reply in free)
    # Pairs of letters span two tokens, a letter beyond ASCII too.
    stops = [run[:2] for run in whole.split("\ufffd") if len(run) > 1][::9]
    stops += [letter for letter in whole if letter > "\x7f" and letter != "\ufffd"][::3]
    cut = 0
    for before, after in zip(free, replies("--stop", json.dumps(stops)), strict=True):
        tokens = before["tokens"]
        texts = [decode(tokens[:n], skip_special_tokens=False) for n in range(len(tokens) + 1)]
        end = next((n for n, text in enumerate(texts) if any(x in text for x in stops)), None)
        if end is None:
            assert after == before
            continue
        cut += 1
        assert (after["tokens"], after["response"]) == (tokens[:end], texts[end])
        assert not after["truncated"]
    assert cut > 2


def test_a_reward_sees_the_stop_string(job):
    samples = []
    letters = list("abcdefghijklmnopqrstuvwxyz")
    job |= {"steps": 1, "max_new_tokens": 60, "stop": letters}
    inphase.train(**job, reward=lambda sample: samples.append(sample) or sample.index % 2)
    stopped = [sample for sample in samples if set(sample.response) & set(letters)]
    assert len(stopped) > len(samples) / 2
    for sample in stopped:
        earlier = byte_tokenizer().decode(sample.tokens[-sample.response_length : -1])
        assert not (sample.truncated or set(earlier) & set(letters))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_the_tokens_bytes_add_up_to_the_text(tmp_path, kind):
    library = byte_tokenizer()
    if kind == "sentencepiece":
        symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
        library = Library(
            models.BPE({x: n for n, x in enumerate(symbols)}, [("▁", "a")], byte_fallback=True)
        )
        library.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        library.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = Tokenizer(tmp_path), " a hello\n\té 答案\xad<think>🙂"
    assert b"".join(tokenizer.token_bytes[id] for id in tokenizer.encode(text)) == text.encode()


def test_named_fields_stand_for_metadata_and_tools(job, tmp_path):
    template = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template)
    rows = [
        {"prompt": [user("Q")], "info": {"own": {"n": 1}}, "fns": [{"name": "add"}], "tools": 7},
        {"prompt": [user("R")], "metadata": {"n": 2}},
    ]
    job |= {"data": write_rows(tmp_path / "named.jsonl", rows), "batch_size": 2, "steps": 1}
    seen = {}

    def reward(sample):
        seen[byte_tokenizer().decode(sample.tokens[: -sample.response_length])] = sample.metadata
        return sample.index % 2

    keys = {"metadata_key": "info.own", "tool_key": "fns"}
    inphase.train(**job | keys, reward=reward, chat_template=tmp_path / "chat.jinja")
    assert seen == {'[{"name": "add"}]Q': {"n": 1}, "R": {}}
