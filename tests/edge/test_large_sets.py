"""A set that is encoded step by step is the one that encoding it all at once would give."""

import random
import tracemalloc

import inphase
import pytest
from edge_support import (
    assistant,
    call,
    make_encoder,
    published_template,
    user,
    write_model_files,
    write_rows,
)
from inphase import InputError
from inphase.data import dataset as data
from inphase.data import large_sets
from inphase.files import read_records
from inphase.hf.template import ChatTemplate
from inphase.rewards.graders import label_rule

TWICE = (
    "{% for m in messages %}{{ m.content }}<|im_start|>{{ m.role }}{{ m.content }}<|im_end|>"
    "{% endfor %}"
)


@pytest.fixture(autouse=True)
def few_rows_are_many(monkeypatch):
    monkeypatch.setattr(data, "MOST_ENCODED_AT_ONCE", 3)
    monkeypatch.setattr(large_sets, "CHUNK_ROWS", 20)
    monkeypatch.setattr(data, "fork_count", lambda: 2)


def varied_rows(count):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices("aé你😀 \n", k=rng.choice([1, 10, 100, 300]))) + "."

    def tool_chat():
        arguments = {f"k{n}": [n] for n in range(rng.choice([1, 30]))}
        calling = assistant("", tool_calls=[call(**arguments)])
        return {
            "messages": [user("Q"), calling, {"role": "tool", "content": text()}, assistant("A")],
            "tools": [{"type": "function", "function": {"name": "add", "parameters": arguments}}],
        }

    makers = [
        lambda: {"prompt": text(), "label": text()},
        lambda: {"messages": [user(text()), assistant(text(), reasoning_content=text())]},
        lambda: {"messages": [user(text()), assistant(text())] * rng.randint(1, 3)},
        lambda: {"messages": [user(text()), assistant(text(), reasoning_content=text())] * 3},
        lambda: {"input_ids": [9] * rng.randint(2, 1500)},
        tool_chat,
    ]
    return [rng.choice(makers)() for _ in range(count)]


def both_ways(path, encoder, imitates, **more):
    def load(on_demand):
        records = read_records(str(path))
        if imitates:
            return data.target_set("a", records, encoder, on_demand)
        return data.prompt_set("a", records, encoder, 16, on_demand=on_demand, **more)

    return load(False), load(True)


def spelt(dataset):
    rows = [(e.row.tokens, e.row.loss_mask, e.row.max_new_tokens) for e in dataset.examples]
    return dataset.fingerprint, dataset.recognised, rows, [e.place for e in dataset.examples]


@pytest.mark.parametrize("imitates", [True, False], ids=["sft", "grpo"])
@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen2_5", "llama3_1", "plain"])
@pytest.mark.mostly_slow(quick=3)
def test_the_same_rows_are_kept_with_the_same_ids(template, imitates, tmp_path, capsys):
    is_plain = template == "plain"
    folder = write_model_files(tmp_path / "m", None if is_plain else published_template(template))
    rows = [row for row in varied_rows(150) if not (is_plain and "messages" in row)]
    encoder = make_encoder(folder, max_length=600 if is_plain else 1400)
    at_once, deferred = both_ways(write_rows(tmp_path / "a", rows), encoder, imitates)
    assert not isinstance(deferred.examples, list)
    assert spelt(deferred) == spelt(at_once)
    first, second = (line for line in capsys.readouterr().err.splitlines() if "left out" in line)
    assert first == second


@pytest.mark.parametrize("forks", [0, 1, 3])
def test_the_same_is_said_with_any_number_of_forks(forks, model_dir, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(data, "fork_count", lambda: forks)
    late = [{"messages": [user("Q"), assistant("1.0", weight=0)], "label": "1.0", "note": 1}] * 30
    rows = [row for row in varied_rows(100) if "tools" not in row]
    path = write_rows(tmp_path / "a", rows + late)
    encoder = make_encoder(model_dir, max_length=900)

    def load(on_demand):
        dataset = data.target_set("a", read_records(str(path)), encoder, on_demand)
        return spelt(dataset), capfd.readouterr()

    expected = load(on_demand=False)
    assert load(on_demand=True) == expected
    for remark in ("not used: note", "left out", "a spreadsheet", "to learn"):
        assert remark in expected[1].err


def test_what_a_fork_has_seen_before_changes_no_result(model_dir, tmp_path, monkeypatch, capsys):
    late = [{"prompt": "x" * (1 + n * 7 % 50)} for n in range(200)]
    path = write_rows(tmp_path / "a", [{"input_ids": [9]}] * 20 + late)
    remarks = set()
    for forks in (0, 1, 2, 3):
        monkeypatch.setattr(data, "fork_count", lambda forks=forks: forks)
        encoder = make_encoder(model_dir, max_length=160)
        data.prompt_set("a", read_records(str(path)), encoder, 60, on_demand=True)
        remarks.add(capsys.readouterr().err)
    (remark,) = remarks
    assert "may shorten the reply limit of up to" in remark


@pytest.mark.parametrize("second", ['{"prompt": 1', '{"prompt": null}'])
@pytest.mark.parametrize("gap", [0, 25, 100])
def test_the_first_fault_in_the_file_is_the_one_reported(second, gap, model_dir, tmp_path):
    good = '{"prompt": "a"}'
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join([*[good] * 70, '{"prompt": ""}', *[good] * gap, second, good]))
    records, encoder = read_records(str(path)), make_encoder(model_dir)
    with pytest.raises(InputError, match='jsonl:71: "prompt" must be some text'):
        data.prompt_set("a", records, encoder, 16, on_demand=True)


def test_a_template_counts_as_used_when_only_late_rows_need_it(model_dir, tmp_path):
    for late, is_used in [({"input_ids": [9]}, False), ({"prompt": "a"}, True)]:
        path = write_rows(tmp_path / "a", [{"input_ids": [9]}] * 50 + [late])
        encoder = make_encoder(model_dir)
        data.prompt_set("a", read_records(str(path)), encoder, 16, on_demand=True)
        assert encoder.uses_template == is_used


def test_a_template_that_repeats_a_text_is_allowed_for(tmp_path):
    encoder = make_encoder(write_model_files(tmp_path / "m", TWICE), max_length=300)
    path = write_rows(tmp_path / "a", [{"prompt": "x" * n} for n in range(1, 200)])
    at_once, deferred = both_ways(path, encoder, imitates=False)
    assert spelt(deferred) == spelt(at_once)
    assert len(deferred.examples) == 146  # 2 * 146 + 6 tokens leave room for one more


def test_a_row_that_outgrows_its_size_is_refused_when_it_is_taken(tmp_path):
    template = "{{ messages[0].content | replace('y', 'y' * 50) }}"
    encoder = make_encoder(write_model_files(tmp_path / "m", template), max_length=100)
    path = write_rows(tmp_path / "a", [{"prompt": text} for text in ("x", "x", "x", "yyy")])
    deferred = data.prompt_set("a", read_records(str(path)), encoder, 16, on_demand=True)
    with pytest.raises(InputError, match="a:4: the row has no room for a reply"):
        deferred.examples[3]


def test_starting_renders_a_fixed_number_of_chats_and_holds_little(
    model_dir, tmp_path, monkeypatch
):
    render, renders = ChatTemplate.render, []
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *a, **k: renders.append(1) or render(*a, **k)
    )

    def cost(count):
        rows = [{"messages": [user(f"{n}" * 40), assistant("x" * 300)]} for n in range(count)]
        path, encoder = write_rows(tmp_path / "a", rows), make_encoder(model_dir)
        renders.clear()
        tracemalloc.start()
        dataset = data.target_set("a", read_records(str(path)), encoder, on_demand=True)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(dataset.examples) == count
        return len(renders), held / path.stat().st_size

    (few, _), (many, memory_ratio) = cost(300), cost(3000)
    assert few == many
    assert memory_ratio < 1.5


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, '"label" is missing'),
        ({"prompt": "\ud83d", "label": 1}, '"prompt" cannot be encoded: .* half of a character'),
        ({"prompt": "a", "label": 1, "metadata": 5}, '"metadata" must be an object'),
        ({"prompt": "a", "label": 1, "max_new_tokens": 0}, '"max_new_tokens" must be'),
        ({"prompt": [user("a"), user("b")], "label": 1}, '"prompt" cannot be .* one message only'),
    ],
)
def test_a_bad_row_far_down_is_still_found_at_the_start(row, message, tmp_path):
    template = "{{ raise_exception('one message only') if messages[1:] else messages[0].content }}"
    encoder = make_encoder(write_model_files(tmp_path / "m", template))
    path = write_rows(tmp_path / "a", [{"prompt": "a", "label": 1}] * 300 + [row])
    with pytest.raises(InputError, match=f"a:301: {message}"):
        data.prompt_set(
            "a", read_records(str(path)), encoder, 16, label_rule("exact"), on_demand=True
        )


def test_a_label_that_the_reward_cannot_read_is_refused_at_the_start(model_dir, tmp_path):
    def check(label):
        if label == "73":
            raise InputError("is odd")

    path = write_rows(tmp_path / "a", [{"prompt": "a", "label": n} for n in range(100)])
    records, encoder = read_records(str(path)), make_encoder(model_dir)
    with pytest.raises(InputError, match='a:74: "label" is odd'):
        data.prompt_set("a", records, encoder, 16, lambda *row: check, on_demand=True)


@pytest.mark.parametrize(
    "how", [{"algorithm": "sft"}, {"reward": lambda s: s.tokens[-1] * s.label}]
)
def test_a_run_is_the_same_and_resumes_either_way(how, job, tmp_path, monkeypatch):
    inphase.train(**job, **how)
    monkeypatch.setattr(data, "MOST_ENCODED_AT_ONCE", 100)
    runs = [job["out"], tmp_path / "at-once"]
    for out in runs:
        inphase.train(**job | {"steps": 3, "out": out}, **how)
    first, second = ((out / "model/model.safetensors").read_bytes() for out in runs)
    assert first == second
