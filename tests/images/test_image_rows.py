"""Rows with images, in the spellings of other programs, become the published processor's pixels."""

import base64
import json
import re
import struct
import threading
import tracemalloc
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from edge_support import (
    assistant,
    byte_tokenizer,
    make_encoder,
    prompts,
    published_template,
    targets,
    user,
    write_model_files,
    write_rows,
)
from image_support import (
    END,
    PAD,
    PLACEHOLDER,
    PROCESSOR,
    START,
    data_url,
    file_of,
    picture,
    write_vision_model,
)
from inphase import InputError
from inphase.data import dataset
from inphase.files import image_files, read_records
from inphase.files.image_sources import Access
from inphase.hf.images import ImageProcessor
from PIL import Image, ImageOps

FIRST, SECOND = picture(2, 3, 1), picture(1, 2, 2)
BARE, AND = {"type": "image"}, {"type": "text", "text": " or "}
ASKED = f"<|im_start|>u{PLACEHOLDER} or {PLACEHOLDER}<|im_end|><|im_start|>a"


def numbered(*indexes):
    return [BARE | {"index": index} for index in indexes]


def text_of(folder, row):
    text = make_encoder(folder).source.tokenizer.decode(row.tokens)
    return text.replace("<|image_pad|>" * 6, "<|image_pad|>").replace(
        "<|image_pad|>" * 2, "<|image_pad|>"
    )


def assert_pixels(row, images):
    assert [each.pixels.tolist() for each in row.images] == [np.array(x).tolist() for x in images]
    assert all(
        row.tokens[x.first_token - 1 : x.first_token + 1] == [START, PAD] for x in row.images
    )


@pytest.fixture
def files(tmp_path):
    (tmp_path / "set").mkdir()
    FIRST.save(tmp_path / "set/a.png")
    SECOND.save(tmp_path / "set/b b.png")
    return tmp_path / "set"


def bare_base64(image):
    return base64.b64encode(file_of(image)).decode()


def url_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image), "detail": "auto"}}


SPELLINGS = {
    "TRL": {"prompt": [user([BARE, AND, BARE])], "images": ["a.png", "b b.png"]},
    "TRL through Arrow": {
        "prompt": [user([BARE | {"text": None}, AND, BARE | {"text": None, "image": None}])],
        "images": [{"bytes": None, "path": "a.png"}, {"bytes": None, "path": "b b.png"}],
    },
    "verl": {
        "prompt": [user("<image> or <image>")],
        "images": [{"image": "a.png"}, {"image": data_url(SECOND)}],
        "reward_model": {"ground_truth": "1"},
    },
    "slime": {"problem": "<image> or <image>", "images": [data_url(FIRST), bare_base64(SECOND)]},
    "a rendered placeholder": {
        "prompt": f"{PLACEHOLDER} or {PLACEHOLDER}",
        "images": '["a.png", "b b.png"]',
    },
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "<image> or <image>"}],
        "Images": ["a.png", "b b.png"],
    },
    "OpenAI": {"messages": [user([url_part(FIRST), AND, url_part(SECOND)])]},
    "Responses and Anthropic": {
        "messages": [
            user(
                [
                    {"type": "input_image", "image_url": data_url(FIRST)},
                    AND,
                    {"type": "image", "source": {"type": "base64", "data": bare_base64(SECOND)}},
                ]
            )
        ]
    },
    "both ways": {"prompt": [user([BARE | {"path": "a.png"}, AND, BARE])], "image": "b b.png"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_prompt(folders, files, name):
    (row,) = prompts(write_rows(files / "rows.jsonl", [SPELLINGS[name]]), folders()).rows
    assert text_of(folders(), row) == ASKED
    assert_pixels(row, [FIRST, SECOND])


def test_parquet_holds_images_as_datasets_writes_them(folders, files):
    images = [{"bytes": file_of(x), "path": "gone.png"} for x in (FIRST, SECOND)]
    rows = [{"prompt": "<image> or <image>", "images": images}, {"prompt": "None.", "images": []}]
    pq.write_table(pa.Table.from_pylist(rows), files / "rows.parquet")
    data = prompts(files / "rows.parquet", folders())
    assert text_of(folders(), data.rows[0]) == ASKED
    assert_pixels(data.rows[0], [FIRST, SECOND])
    assert (data.rows[1].images, data.recognised.endswith("2 images")) == ([], True)


def test_an_image_without_a_place_comes_first_and_is_never_a_target(folders, files):
    rows = [{"question": "Who?", "answer": "Me", "image": f"file://{files}/b%20b.png"}]
    (row,) = targets(write_rows(files / "rows.jsonl", rows), folders()).rows
    assert (
        text_of(folders(), row)
        == f"<|im_start|>u{PLACEHOLDER}Who?<|im_end|><|im_start|>aMe<|im_end|>"
    )
    assert row.loss_mask == [0] * (len(row.tokens) - 3) + [1] * 3
    assert_pixels(row, [SECOND])


@pytest.mark.parametrize("pads", [1, 6])
def test_rows_of_ids_take_images_too(folders, files, pads):
    rows = [{"input_ids": [20, START, *[PAD] * pads, END, 21], "images": ["a.png"]}]
    (row,) = targets(write_rows(files / "rows.jsonl", rows), folders()).rows
    assert row.tokens == [20, START, *[PAD] * 6, END, 21]
    assert row.loss_mask == [0, 1, *[0] * 6, 1, 1]
    assert_pixels(row, [FIRST])


def test_the_published_template_writes_the_images_its_way(files):
    """It numbers them on request, and rounds that think are learnt apart."""
    template = published_template("qwen3_5_think")
    folder = write_vision_model(files / "model", "dense", template, weights=False)
    chat = [user([BARE, AND]), assistant("A", reasoning_content="T"), user([AND, BARE])]
    chat += [assistant("B", reasoning_content="U")]
    path = write_rows(files / "rows.jsonl", [{"messages": chat, "images": ["a.png", "b b.png"]}])
    early, whole = targets(path, folder, chat_template_kwargs={"add_vision_id": True}).rows
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(chat, tokenize=False, add_vision_id=True)
    assert "Picture 2" in text
    assert text_of(folder, whole).rstrip() == text.rstrip()
    assert_pixels(early, [FIRST])
    assert_pixels(whole, [FIRST, SECOND])


@pytest.mark.parametrize(
    ("width", "height", "limits"),
    [
        (640, 480, {}),
        (17, 900, {}),
        (48, 80, {}),
        (1500, 1001, {"most": 300_000}),
        (300, 200, {"least": 2**19}),
    ],
)
def test_pixels_equal_the_published_processors(tmp_path, width, height, limits):
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": {}}))
    size = {"shortest_edge": limits.get("least", 2**16), "longest_edge": limits.get("most", 2**24)}
    theirs = transformers.Qwen2VLImageProcessorPil(**PROCESSOR | {"patch_size": 16, "size": size})
    file = file_of(picture(height, width, side=1), "JPEG")
    (tmp_path / "a.jpg").write_bytes(file)
    expected = theirs(images=[Image.open(tmp_path / "a.jpg")], return_tensors="pt")
    image = ImageProcessor(tmp_path, **limits).open(file, "it", Access())
    assert expected["image_grid_thw"].tolist() == [[1, 2 * image.rows, 2 * image.columns]]
    patches = image.pixels().view(image.rows, 2, 16, image.columns, 2, 16, 3)
    values = (patches.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, 256) / 255 - 0.5) * 2
    assert torch.equal(values.expand(-1, -1, 2, -1).flatten(1), expected["pixel_values"])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_images_are_turned_upright(kind, tmp_path):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        (path := tmp_path / "turned").write_bytes(file_of(FIRST, kind, exif=exif))
        with Image.open(path) as stored:
            upright = np.array(ImageOps.exif_transpose(stored))
        assert upright.shape[:2] == ((24, 16) if orientation > 4 else (16, 24))
        assert image_files.upright_size(path.read_bytes()) == upright.shape[:2]
        assert np.array_equal(image_files.decoded(path.read_bytes()), upright)
        with Image.open(path) as opened:  # a caller's own image is copied, and the copy is read
            assert np.array_equal(image_files.decoded(image_files.decoded(opened)), upright)


def test_palettes_transparency_and_deep_greys_look_as_in_a_viewer():
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 9, 80, 200])
    for file, expected in [
        (file_of(palette, transparency=0), [[255] * 3, [9, 80, 200]]),
        (file_of(palette, "GIF"), [[0] * 3, [9, 80, 200]]),
        (file_of(Image.frombytes("LA", (2, 1), b"\0\0\0\x80")), [[255] * 3, [127] * 3]),
        (file_of(Image.fromarray(np.array([[0x1000, 0x8000]], np.uint16))), [[16] * 3, [128] * 3]),
        (file_of(Image.new("CMYK", (2, 1), (255, 0, 0, 0)), "TIFF"), [[0, 255, 255]] * 2),
    ]:
        assert np.array(image_files.decoded(file)).tolist() == [expected]


def claiming(width, height):
    """A small PNG whose header gives that size."""
    file = file_of(FIRST)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("contents", "problem"),
    [
        (file_of(FIRST)[:-400], "is damaged"),
        (file_of(picture(9, 9), "JPEG")[:-900], "is damaged"),
        (b"%!PS-Adobe-3.0", "is damaged, or is none of PNG"),
        (b"", "is damaged, or is none of PNG"),
        (claiming(12_000, 12_000), "has more pixels than the limit of 134,217,728"),
        (claiming(10**6, 10**6), "has more pixels than the limit"),
        (file_of(Image.new("RGB", (402, 2))), "is 402x2, but one side may be only 200 times"),
        (file_of(Image.new("F", (8, 8), 0.5), "TIFF"), "has signed or 32-bit values"),
        (file_of(Image.new("I", (8, 8), 200), "TIFF"), "has signed or 32-bit values"),
        (None, "is no file: 'c.png'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_row(folders, files, contents, problem):
    if contents is not None:
        (files / "c.png").write_bytes(contents)
    rows = [{"prompt": "?", "images": ["a.png", name]} for name in ("a.png", "c.png", "a.png")]
    with pytest.raises(InputError, match=rf"rows.jsonl:2: image 2 {problem}"):
        prompts(write_rows(files / "rows.jsonl", rows), folders())


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "<image><image>", "images": ["a.png"]}, "2 places .* there are 1"),
        ({"prompt": "<image>", "images": ["a.png"] * 2}, "1 place .* there are 2"),
        ({"prompt": "<image>", "images": []}, "1 place .* there are 0"),
        ({"prompt": "?", "image": str({"bytes": b"\x89PNG"})}, "printed form of Python's bytes"),
        ({"prompt": "?", "image": str(b"\x89PNG")}, "printed form of Python's bytes"),
        ({"prompt": "<image>", "image": None}, "1 place .* there are 0"),
        ({"prompt": "<image>", "image_path": "a.png"}, "image_path.*--image-key"),
        ({"prompt": [user("<image>")], "shots": [{"path": "a.JPG"}]}, "shots.*--image-key"),
        ({"prompt": "?", "file_name": "a.png"}, "file_name.*--image-key"),
        ({"prompt": [user([AND | {"image": "a.png"}])]}, "each image in a part"),
        ({"prompt": [user(numbered(1, 0))], "images": ["a.png"] * 2}, '"index": 1 in the part'),
        ({"prompt": [user([BARE])]}, "1 place .* there are 0"),
        ({"prompt": PLACEHOLDER}, "1 place .* there are 0"),
        ({"prompt": [user([url_part(FIRST)])], "images": ["a.png"]}, "0 places .* there are 1"),
        ({"input_ids": [START, PAD, PAD, END, 9]}, "1 place for an image, but 0 images"),
        ({"input_ids": [START, PAD, PAD, END, 9], "images": ["a.png"]}, "needs 6 tokens"),
        ({"messages": [user("Q"), assistant([BARE]), user("Q")]}, "to be text"),
        ({"prompt": "?", "images": [7]}, "must be a path, bytes or a data URL, got 7"),
        ({"prompt": "?", "images": ["data:image/png;base64,A"]}, "not valid base64"),
        ({"prompt": "?", "images": ["a.png"], "image": "a.png"}, "both hold images"),
        ({"prompt": "?", "images": [{"image": "a.png", "max_pixels": -1}]}, "not a count"),
        ({"prompt": "?", "videos": ["a.mp4"]}, "video"),
    ],
)
def test_no_image_is_dropped_silently(folders, files, row, problem):
    with pytest.raises(InputError, match=rf"rows.jsonl:1.*{problem}"):
        prompts(write_rows(files / "rows.jsonl", [row]), folders())


def test_rows_that_only_resemble_those_are_read(folders, files):
    rows = [
        {"prompt": [user(numbered(0)), assistant("A"), user(numbered(1))], "images": ["a.png"] * 2},
        {"prompt": "What is an <image> in a.png", "file_name": "a.svg"},
        {"prompt": "?", "thumbnail": "a.png"},
        {"prompt": "?", "image": None},
    ]
    read = [prompts(write_rows(files / "rows.jsonl", [row]), folders()).rows[0] for row in rows]
    assert [len(row.images) for row in read] == [2, 0, 0, 0]


def test_a_model_without_a_tower_says_so(files):
    folder = write_model_files(files / "model")
    for row in ({"prompt": "?", "image": "a.png"}, {"prompt": [user([BARE])]}):
        with pytest.raises(
            InputError, match=r"rows.jsonl:1: the row has an image.*no vision tower"
        ):
            prompts(write_rows(files / "rows.jsonl", [row]), folder)
    (row,) = prompts(write_rows(files / "rows.jsonl", [{"prompt": "<image>"}]), folder).rows
    assert "<image>" in byte_tokenizer().decode(row.tokens)


def test_a_row_that_is_too_long_is_left_out_whole(folders, files, capsys):
    """It is never cut, which would part an image from some of its tokens.

    Another trainer's fault: https://github.com/2U1/Qwen-VL-Series-Finetune/issues/152
    """
    large = data_url(picture(6, 6))
    rows = [{"prompt": "?", "images": [x]} for x in (large, {"image": large, "max_pixels": 256})]
    path = write_rows(files / "rows.jsonl", rows)
    assert [row.tokens.count(PAD) for row in prompts(path, folders(), max_length=30).rows] == [4]
    assert re.search("left out 1 of 2 rows.*--max-image-pixels", capsys.readouterr().err)
    assert prompts(path, folders(), max_image_pixels=9 * 64).rows[0].tokens.count(PAD) == 9


def test_a_url_is_fetched_only_if_that_is_allowed(folders, files):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=files)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        path = write_rows(files / "rows.jsonl", [{"prompt": "?", "image": f"{root}/a.png"}])
        with pytest.raises(InputError, match=r"rows.jsonl:1: image 1 is a URL; pass --fetch"):
            prompts(path, folders())
        assert asked == []
        assert_pixels(prompts(path, folders(), fetch_image_urls=True).rows[0], [FIRST])
        assert asked == ["/a.png"]
        write_rows(path, [{"prompt": "?", "image": f"{root}/gone.png"}])
        with pytest.raises(InputError, match=r"rows.jsonl:1.*cannot be fetched.*404"):
            prompts(path, folders(), fetch_image_urls=True)
        server.shutdown()


def test_the_fingerprint_follows_the_files_and_not_their_folder(folders, files):
    path = write_rows(files / "rows.jsonl", [{"prompt": "?", "image": "a.png"}])
    before = prompts(path, folders()).fingerprint
    moved = files.rename(files.with_name("moved"))
    assert prompts(moved / path.name, folders()).fingerprint == before
    picture(2, 3, 5).save(moved / "a.png")
    assert prompts(moved / path.name, folders()).fingerprint != before


@pytest.mark.parametrize("deferred", [False, True])
def test_a_set_holds_neither_files_nor_pixels_and_decodes_on_other_threads(
    folders, files, monkeypatch, deferred
):
    monkeypatch.setattr(dataset, "MOST_ENCODED_AT_ONCE", 5 if deferred else 100)
    images = [picture(20, 20, seed) for seed in range(40)]
    rows = [{"messages": [user([url_part(image)])]} for image in images]
    path, encoder = write_rows(files / "rows.jsonl", rows), make_encoder(folders())
    threads, load = set(), Image.Image.convert

    def convert(*arguments):
        threads.add(threading.current_thread())
        return load(*arguments)

    monkeypatch.setattr(Image.Image, "convert", convert)
    prompts(write_rows(files / "imports.jsonl", rows[:1]), folders())
    tracemalloc.start()
    data = dataset.prompt_set("set", read_records(str(path)), encoder, 8, on_demand=True)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < path.stat().st_size / 10
    monkeypatch.setattr(dataset, "_MOST_PIXELS_AT_ONCE", 16 * 160**2)
    parts = list(data.in_parts())
    assert [first for first, _ in parts] == [0, 16, 32]
    assert_pixels(parts[2][1][7], [images[39]])
    assert threads and threading.main_thread() not in threads
