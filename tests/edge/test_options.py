import pytest
from edge_support import ROOT
from inphase import InputError, _engine
from inphase.cli import reference
from inphase.config.options import TrainOptions
from inphase.config.recipe import read_recipe, train_options
from inphase.config.schema import parse_values

NEEDED = {"model": "m", "data": "d", "out": "o", "reward": "exact", "device": "cpu"}


def resolve(recipe=None, **keywords):
    return train_options(recipe and str(recipe), parse_values(TrainOptions, NEEDED | keywords))


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.yaml").write_bytes(text.encode())
        return str(tmp_path / "recipe.yaml")

    return write


def test_the_reference_page_is_current():
    page = (ROOT / "docs" / "options.md").read_text()
    assert page == reference.render(), "run python -m inphase.cli.reference > docs/options.md"


def test_defaults_follow_the_algorithm_and_the_device():
    grpo, sft = resolve(), resolve(algorithm="sft")
    assert (grpo.lr, grpo.loss_mean, sft.lr, sft.loss_mean) == (1e-6, "sequence", 1e-5, "token")
    assert (grpo.dtype, grpo.moment_dtype) == ("float32", "float32")
    assert (resolve(device="cuda").dtype, resolve(device="cuda").moment_dtype) == ("bfloat16",) * 2
    assert (grpo.kl_loss_coef, grpo.entropy_coef, grpo.warmup_steps) == (0, 0, 0)
    assert resolve(eps_clip=0.1).eps_clip_high == 0.1
    assert (grpo.epochs, resolve(steps=3).epochs) == (1, None)


def test_the_default_device_is_one_that_works():
    options = resolve(device=None)
    _engine.check_device(options.device)
    assert options.dtype == {"cpu": "float32", "cuda": "bfloat16"}[options.device]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batchsize": 1}, "unknown option batchsize; did you mean batch_size?"),
        ({"learning_rate": 1}, "did you mean lr?"),
        ({"batch_size": 0}, "batch_size must be at least 1, got 0"),
        ({"batch_size": 1.5}, "must be a whole number"),
        ({"batch_size": True}, "must be a whole number"),
        ({"steps": "1.000"}, "must be a whole number"),
        ({"steps": 10**12}, "must be at most"),
        ({"lr": "nan"}, "must be finite"),
        ({"lora_alpha": 1e300}, "must be at most 1e"),
        ({"lr": "0,001"}, "must be a number"),
        ({"top_p": 0}, "above 0 and at most 1"),
        ({"adam_beta2": 1}, "below 1"),
        ({"optimizer": "lion"}, "one of adamw, muon, sgd"),
        ({"shuffle": "maybe"}, "true or false"),
        ({"data": ["rows"]}, "must be a path"),
        ({"chat_template_kwargs": "[1]"}, "a JSON object"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"reward": None}, "GRPO needs --reward"),
        ({"temperature": 0}, "--temperature above 0"),
        ({"eval_every": 2}, "needs --eval-data"),
        ({"min_lr": 1.0}, "is above --lr"),
        ({"model": None, "out": None}, "--out and --model must be given"),
    ],
)
def test_bad_options_are_named(keywords, message):
    with pytest.raises(InputError) as caught:
        resolve(**keywords)
    assert message in str(caught.value)


def test_recipe_values_mean_what_they_would_as_flags(recipe):
    path = recipe(
        "\ufefflr: 1e-6\r\nbatch-size: '16'\r\nseed: 010\r\nshuffle: No\r\nsystem_prompt: yes\r\n"
        "recompute: none\r\nsteps:\r\nstop_token_ids: [3, 4]\r\nchat_template_kwargs: {a: false}"
    )
    assert read_recipe(path) == {
        "lr": 1e-6,
        "batch_size": 16,
        "seed": 10,
        "shuffle": False,
        "system_prompt": "yes",
        "recompute": "none",
        "stop_token_ids": (3, 4),
        "chat_template_kwargs": {"a": False},
    }


def test_an_exponent_makes_a_number_at_any_depth(recipe):
    path = recipe("hook_args: {a: 1e-6, b: [2.5E3], c: '1e-6'}")
    assert read_recipe(path) == {"hook_args": {"a": 1e-6, "b": [2500], "c": "1e-6"}}


def test_a_no_break_space_separates_a_key_but_is_kept_in_text(recipe):
    path = recipe("lr:\xa01\nseed\xa0: 2\nsystem_prompt: |-\n  Note\xa0: 3\xa0km")
    assert read_recipe(path) == {"lr": 1, "seed": 2, "system_prompt": "Note\xa0: 3\xa0km"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\ngroupsize: 4", ":2: unknown option groupsize; did you mean group_size?"),
        ("lr: 1\nlr: 2", ":2: lr is already set on line 1"),
        ("\nlr: fast", ":2: lr must be a number, got 'fast'"),
        ("lr: [1", "not valid YAML"),
        ("chat_template_kwargs: !!python/object/apply:int [1]", "not valid YAML"),
        ("\nhook_args: {day: 2026-13-01}", ":2: not valid YAML: this is no timestamp"),
        ("hook_args: {a: !!bool maybe}", ":1: not valid YAML: this is no bool"),
        ("- lr", "`option: value`"),
    ],
)
def test_bad_recipes_are_named_by_line(recipe, text, message):
    with pytest.raises(InputError, match=r"recipe\.yaml") as caught:
        read_recipe(recipe(text))
    assert message in str(caught.value)


def test_flags_override_the_recipe(recipe):
    options = resolve(recipe("lr: 0.5\nsteps: 7\nseed: 3"), lr=0.25, epochs=2)
    assert (options.lr, options.seed, options.steps, options.epochs) == (0.25, 3, None, 2)


def test_inputs_are_found_beside_the_recipe(recipe, tmp_path):
    for name in ("rows.jsonl", "grade.py", "run"):
        (tmp_path / name).touch()
    path = recipe("data: rows.jsonl\nreward: grade.py:f\nmodel: a/b\neval_data: x.jsonl\nout: run")
    assert read_recipe(path) == {
        "data": str(tmp_path / "rows.jsonl"),
        "reward": f"{tmp_path / 'grade.py'}:f",
        "model": "a/b",
        "eval_data": "x.jsonl",
        "out": "run",
    }


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_recipes_are_complete(path):
    options = train_options(str(path), {"data": "train.jsonl", "eval_data": "test.jsonl"})
    assert options.out.startswith("runs/")


@pytest.mark.parametrize("flag", ["--data", "--eval-data", "--reward"])
def test_a_repeated_flag_loses_no_value(flag, cli):
    status, _, said = cli("train", flag, "a", f"{flag}=b")
    assert status == 2 and f"error: {flag} is given twice" in said
