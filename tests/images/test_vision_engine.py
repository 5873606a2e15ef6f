"""The vision tower and M-RoPE against transformers, in training, prefill and decode."""

import json
import shutil

import pytest
import torch
from engine_models import read_tensors
from engine_oracle import (
    assert_all_close,
    assert_as_good,
    assert_gradients_as_good,
    assert_same_bits,
    gradients_of,
    joined,
)
from image_support import (
    END,
    PAD,
    START,
    TOWER,
    engine_row,
    followed_by,
    picture,
    placed,
    sequence,
    write_vision_model,
)
from inphase import _engine, _testing
from inphase._engine import InputError, Row, SamplingOptions, Service, Tuning
from safetensors.torch import save_file

TALL, WIDE, LARGE = picture(5, 2, 1), picture(1, 7, 2), picture(9, 11, 3)
ROWS = [
    sequence(3, TALL, 5),
    sequence(20),
    sequence(WIDE, 2, LARGE, TALL, 40, seed=1),
    sequence(3, picture(5, 2, 4), 5),  # the first row's ids
]


@pytest.fixture
def load(folders, device):
    def load(name="dense", dtype="float32", exact=False, **tuning):
        model = _engine.Model(str(folders(name)), device, dtype, None, exact, "", Tuning(**tuning))
        model.load_vision_tower()
        return model

    return load


def logprobs(model, rows, **options):
    images = [placed(row) for row in rows]
    return model.logprobs([row["input_ids"] for row in rows], images=images, **options)


def generate(model, prompts, **options):
    return model.generate([*map(engine_row, prompts)], SamplingOptions(**options))


def expected(oracle, rows):
    values = torch.cat([oracle.logprobs(row) for row in rows])
    return values.detach(), gradients_of(-values.mean(), oracle.model)


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_logprobs_and_every_gradient_are_transformers(load, oracles, name):
    model, (values, gradients) = load(name, trains_vision=True), expected(oracles(name), ROWS)
    for tokens in (8192, 20):
        actual = joined(logprobs(model, ROWS, microbatch_tokens=tokens))
        torch.testing.assert_close(actual, values, rtol=1e-4, atol=0)
        rows = [*map(engine_row, ROWS)]
        assert_all_close(_testing.gradients(model, rows, tokens), gradients, 1e-4)


def test_a_frozen_tower_leaves_the_other_gradients_as_they_are(load, oracles):
    _, gradients = expected(oracles(), ROWS)
    others = {name: x for name, x in gradients.items() if not name.startswith(TOWER)}
    assert_all_close(_testing.gradients(load(), [*map(engine_row, ROWS)]), others, 1e-4)


@pytest.mark.parametrize("shared", [8, 18])
def test_a_prompt_is_shared_only_by_rows_with_the_same_pixels(load, oracles, shared):
    """8 tokens end in the middle of the image."""
    rows = [followed_by(ROWS[n], [7, n, k, 9]) for n in (0, 3) for k in range(2)]
    model = load(trains_vision=True)
    actual = _testing.gradients(model, [*map(engine_row, rows)], shared_tokens=shared)
    assert_all_close(actual, expected(oracles(), rows)[1], 1e-4)
    assert model.encoded_images() == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense", {}),
        ("experts", {"prefill_tokens": 7}),
        ("dense", {"speculate": "ngram", "draft_batch": 64, "top_k": 0, "max_sequences": 5}),
    ],
)
def test_the_sampler_turns_by_row_and_column_and_goes_on_from_there(load, oracles, name, options):
    """Images that are not square show a dropped axis, and shift the positions of the reply.

    Another trainer's fault: https://github.com/THUDM/slime/issues/2336
    """
    model = load(name)
    replies = generate(model, ROWS, max_new_tokens=12, group_size=3, **options)
    actual = joined(reply.logprobs for reply in replies)
    torch.testing.assert_close(actual, oracles(name).of_replies(ROWS, replies), rtol=1e-4, atol=0)
    assert model.encoded_images() == 4  # each distinct one, however the prefill was cut


@pytest.mark.parametrize(("name", "dtype"), [("dense", "float32"), ("wide", "bfloat16")])
@pytest.mark.parametrize("speculate", ["ngram", "mtp"])
def test_speculation_changes_no_reply(tmp_path, device, name, dtype, speculate):
    folder = write_vision_model(tmp_path / "files", name, weights=False)
    model = _engine.Model(str(folder), device, dtype, 0, tuning=Tuning(has_mtp_head=True))
    model.load_vision_tower()
    options = {"max_new_tokens": 30, "temperature": 0, "draft_batch": 8}
    guessed = generate(model, ROWS, speculate=speculate, **options)
    assert sum(reply.drafted for reply in guessed) > 0
    for row, reply in zip(ROWS, guessed, strict=True):
        (scored,) = logprobs(model, [followed_by(row, reply.tokens)])
        tolerance = 1e-4 if dtype == "float32" else 0.05
        assert reply.logprobs == pytest.approx(scored[-30:], abs=tolerance)


def copied(gradients):
    return {name: values.clone() for name, values in gradients.items()}


def stacked(batches):
    return {name: torch.stack([each[name] for each in batches]) for name in batches[0]}


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("name", ["wide", "wide-72"])
@pytest.mark.mostly_slow(quick=1)
def test_bfloat16_is_as_good_as_transformers(load, oracles, name):
    """On a GPU, this runs M-RoPE in each of the kernels, and decode under graphs."""
    model = load(name, "bfloat16", trains_vision=True)
    both = oracles(name, torch.bfloat16), oracles(name)
    # An image's tokens are alike, and so are their errors. Only many images average out the luck.
    rows = [sequence(n, picture(1 + n % 5, 2 + n % 6, n), 20, seed=n) for n in range(48)]
    # A gradient with a row for each of two heads needs several batches for that. In one large
    # batch, transformers' sums in bfloat16 would be the worse, and easier to match.
    batches = []
    for part in (rows[:16], rows[16:32], rows[32:]):
        (rounded, rounded_grads), (exact, exact_grads) = (expected(each, part) for each in both)
        assert_as_good(joined(logprobs(model, part)), rounded, exact)
        gradients = _testing.gradients(model, [*map(engine_row, part)])
        batches.append([copied(each) for each in (gradients, rounded_grads, exact_grads)])
    assert_gradients_as_good(*map(stacked, zip(*batches, strict=True)))
    for options in ({}, {"speculate": "ngram", "draft_batch": 8, "temperature": 0}):
        replies = generate(model, ROWS, max_new_tokens=40, group_size=2, **options)
        actual = joined(reply.logprobs for reply in replies)
        assert_as_good(actual, *(each.of_replies(ROWS, replies) for each in both))


def test_exact_mode_agrees_bit_for_bit(load, device):
    """Two models, so that the one that scores has not cached what the sampler encoded."""
    settings = ("wide", "bfloat16") if device == "cuda" else ("dense", "float32")
    sampler, scorer = (load(*settings, exact=True, trains_vision=True) for _ in range(2))
    replies = generate(sampler, ROWS, max_new_tokens=20, group_size=2, prefill_tokens=64)
    rows = [followed_by(ROWS[n // 2], reply.tokens) for n, reply in enumerate(replies)]
    scores = logprobs(scorer, rows[::-1], microbatch_tokens=100)[::-1]
    assert [row[-20:] for row in scores] == [reply.logprobs for reply in replies]
    assert_same_bits(*(_testing.gradients(x, [*map(engine_row, rows)]) for x in (sampler, scorer)))


def test_on_a_cpu_the_number_of_threads_changes_no_bit(folders, oracles):
    rows, results = [sequence(picture(19, 23), 5)], []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        model = _engine.Model(str(folders("wide-72")), "cpu", "float32", exact=True)
        model.load_vision_tower()
        results.append(logprobs(model, rows))
    torch.set_num_threads(1)
    assert results[0] == results[1] == results[2]
    expected = oracles("wide-72").logprobs(rows[0]).detach()
    torch.testing.assert_close(joined(results[0]), expected, rtol=1e-4, atol=0)


def test_the_prefix_cache_keys_on_pixels(load):
    model, options = load(), SamplingOptions(max_new_tokens=4, temperature=0)
    changed = LARGE.copy()
    changed.paste("red", (70, 60, 88, 72))
    first, again, other = (sequence(70, image, 30) for image in (LARGE, LARGE.copy(), changed))
    alone = [
        joined([generate(model, [x], max_new_tokens=4, temperature=0)[0].logprobs])
        for x in (first, other)
    ]
    service = Service(model, 512, SamplingOptions(cache_bytes=2**24))

    def ask(row):
        service.submit(row["input_ids"], options, images=placed(row))
        news = [each for batch in iter(lambda: service.run(1), []) for each in batch]
        return news[-1].reused_tokens, joined(each.reply.logprobs for each in news)

    assert not torch.allclose(*alone, atol=1e-4)
    for row, reused, values in ((first, 0, alone[0]), (again, 192, alone[0]), (other, 0, alone[1])):
        tokens, actual = ask(row)
        assert tokens == reused
        torch.testing.assert_close(actual, values, rtol=0, atol=2e-5)


def test_images_that_differ_in_one_byte_are_told_apart(load):
    changed, model = LARGE.copy(), load()
    changed.putpixel((50, 40), (LARGE.getpixel((50, 40))[0] ^ 1, *LARGE.getpixel((50, 40))[1:]))
    logprobs(model, [sequence(image, 2) for image in (LARGE, changed, LARGE.copy())])
    assert model.encoded_images() == 2


def test_a_sampled_image_token_is_plain_text(load, oracles):
    """Another trainer's fault: https://github.com/StarsfieldAI/R1-V/issues/91"""
    row = followed_by(ROWS[0], [PAD, PAD, 5, START, PAD, END, 8])
    model, (values, gradients) = load(trains_vision=True), expected(oracles(), [row])
    torch.testing.assert_close(joined(logprobs(model, [row])), values, rtol=1e-4, atol=0)
    assert_all_close(_testing.gradients(model, [engine_row(row)]), gradients, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_keeps_a_frozen_tower_bit_for_bit(folders, device, tmp_path, dtype):
    source = shutil.copytree(folders(), tmp_path / "source")
    tensors = {k: x + 1e-5 * k.startswith(TOWER) for k, x in read_tensors(source).items()}
    save_file(tensors, source / "model.safetensors", metadata={"format": "pt"})
    model = _engine.Model(str(source), device, dtype)
    model.load_vision_tower()
    model.export(str(tmp_path / "out"))
    assert_same_bits(read_tensors(tmp_path / "out"), tensors)


def test_images_that_do_not_fit_are_refused(load, folders, device):
    model, ids, (image,) = load(), ROWS[0]["input_ids"], placed(ROWS[0])
    with pytest.raises(InputError, match="without its vision tower"):
        logprobs(_engine.Model(str(folders()), device, "float32"), ROWS)
    for row, problem in [
        (Row(ids[:10], images=[image]), "cut off"),
        (Row(ids[:14], images=[image]), "cut off"),
        (Row(ids, images=[image, image]), "overlaps"),
        (Row(ids, images=[_engine.Image(image.pixels, 4, 2, 5)]), "not RGB bytes"),
        (Row(ids, images=[_engine.Image(image.pixels.float(), 4, 5, 2)]), "not RGB bytes"),
    ]:
        with pytest.raises(InputError, match=problem):
            model.generate([row], SamplingOptions())


@pytest.mark.parametrize(
    ("part", "change", "problem"),
    [
        ("vision_config", {"depth": 3}, "lacks the tensor model.visual.blocks.2"),
        ("vision_config", {"depth": 1}, "has no place"),
        ("vision_config", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ("vision_config", {"num_heads": 3}, "multiple of 4 times"),
        ("text_config", {"rope_parameters": {"mrope_section": [4, 0, 0]}}, "mrope_section"),
    ],
)
def test_a_tower_that_we_would_run_wrongly_stops_only_jobs_with_images(
    folders, tmp_path, part, change, problem
):
    folder = shutil.copytree(folders(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {part: config[part] | change}))
    model = _engine.Model(str(folder), "cpu", "float32")
    before = model.logprobs([[1, 2, 3]])
    with pytest.raises(InputError, match=problem):
        model.load_vision_tower()
    assert model.logprobs([[1, 2, 3]]) == before
