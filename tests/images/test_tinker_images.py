"""A client of the Tinker SDK trains on images and samples from them."""

import pytest
import tinker
import torch
from image_support import END, PAD, START, file_of, followed_by, picture, sequence
from tinker_support import logprobs_of, new_client, training_server

pytestmark = pytest.mark.slow

IMAGE = picture(4, 6)
ROW = sequence(5, IMAGE, 9)


def as_chunks(ids, expected_tokens=None):
    before, after = ids[: ids.index(START) + 1], ids[ids.index(END) :]
    tokens = expected_tokens or ids.count(PAD)
    image = tinker.types.ImageChunk(data=file_of(IMAGE), format="png", expected_tokens=tokens)
    texts = (tinker.EncodedTextChunk(tokens=each) for each in (before, after))
    return tinker.ModelInput(chunks=[next(texts), image, next(texts)])


def test_images_in_both_clients(folders, oracles, tmp_path):
    ids = ROW["input_ids"]
    data = [
        tinker.Datum(model_input=as_chunks(ids[:-1]), loss_fn_inputs={"target_tokens": ids[1:]})
    ]
    with training_server(folders(), tmp_path) as server:
        client = new_client(server)
        sampler = client.save_weights_and_get_sampling_client().result()
        settings = tinker.SamplingParams(max_tokens=6, seed=0)
        (reply,) = sampler.sample(as_chunks(ids), 1, settings).result().sequences
        (before,) = logprobs_of(client.forward_backward(data, "cross_entropy").result())
        client.optim_step(tinker.AdamParams(learning_rate=1e-3))
        (after,) = logprobs_of(client.forward(data, "cross_entropy").result())
        with pytest.raises(tinker.RequestFailedError, match="image 1 has 24 tokens, not 3"):
            sampler.sample(as_chunks(ids, 3), 1, settings).result()
    expected = oracles().logprobs(followed_by(ROW, reply.tokens)).detach().float()
    actual = torch.cat([before, torch.tensor(reply.logprobs)])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert after.sum() > before.sum()
