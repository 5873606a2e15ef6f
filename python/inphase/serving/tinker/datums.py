"""A request for a training pass, from protobuf to the engine's data, and its result back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tinker.proto import tinker_public_pb2 as wire

from inphase import _engine
from inphase._engine import InputError
from inphase.data.encoder import Encoder
from inphase.runtime.messages import brief
from inphase.serving.requests import Refusal, Served
from inphase.serving.tinker.model_input import Chunk, ImageChunk, joined_chunks, refuse_chunk

MOST_TARGETS_EACH = 128  # of a position
_MOST_TARGETS = 2**24  # of a request
_OF_SAMPLES = ("logprobs", "advantages")
_LOW, _HIGH = "clip_low_threshold", "clip_high_threshold"
# Each loss's settings, with their defaults.
LOSSES: dict[str, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {_LOW: 0.8, _HIGH: 1.2},
    "cispo": {_LOW: 0.0, _HIGH: 4.0},
    "dro": {"beta": 0.05},
    "gspo": {_LOW: 1 - 3e-4, _HIGH: 1 + 4e-4},
}
_DTYPES = {wire.DTYPE_FLOAT32: np.float32, wire.DTYPE_INT64: np.int64, wire.DTYPE_INT32: np.int32}


@dataclass(frozen=True)
class Pass:
    data: list[_engine.Datum]
    shapes: list[tuple[int, ...]]  # of each datum's targets
    loss: _engine.DatumLoss

    def answer(self, result: _engine.DatumResult) -> bytes:
        message = wire.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord")
        message.metrics["loss:sum"] = result.loss
        parts = torch.split(result.logprobs, [math.prod(shape) for shape in self.shapes])
        for shape, part in zip(self.shapes, parts, strict=True):
            logprobs = message.loss_fn_outputs.add(num_datums=1).fields["logprobs"]
            logprobs.data = part.numpy().tobytes()
            logprobs.offsets = np.array([0, len(logprobs.data)], np.int64).tobytes()
            logprobs.dtype = wire.DTYPE_FLOAT32
            logprobs.trailing_shape.extend(shape[1:])
        return bytes(message.SerializeToString())


def read_pass(request: wire.ForwardBackwardRequest, served: Served, encoder: Encoder) -> Pass:
    loss = _loss(request)
    if not request.data:
        raise Refusal("the request has no data")
    data, shapes, targets = [], [], 0
    for index, message in enumerate(request.data):
        try:
            datum, shape = _datum(message, request.loss_fn, served, encoder)
        except InputError as error:
            raise Refusal(f"datum {index}: {error}") from None
        data.append(datum)
        shapes.append(shape)
        if (targets := targets + math.prod(shape)) > _MOST_TARGETS:
            raise Refusal(f"the request has more than {_MOST_TARGETS:,} targets")
    return Pass(data, shapes, loss)


def _loss(request: wire.ForwardBackwardRequest) -> _engine.DatumLoss:
    name = request.loss_fn
    if name not in LOSSES or request.head_losses:
        asked = "a loss on another head" if request.head_losses else brief(name)
        raise Refusal(f"this server's losses are {', '.join(LOSSES)}; it does not have {asked}")
    settings = dict(LOSSES[name])
    given: dict[str, Any] = dict(request.loss_fn_config)
    for key, value in request.loss_fn_config_v2.items():
        given[key] = value.text if value.HasField("text") else value.number
    for key, setting in given.items():
        if key not in settings:
            raise Refusal(f"the loss {name} has no setting {brief(key)}")
        if isinstance(setting, str) or not 0 <= setting < 1e30:
            raise Refusal(f"{key} must be a finite number from 0, got {brief(setting)}")
    settings |= given
    if settings.get(_LOW, 0) > settings.get(_HIGH, 0):
        raise Refusal(f"{_LOW} is above {_HIGH}")
    return _engine.DatumLoss(name, **settings)


def _datum(
    message: wire.Datum, loss: str, served: Served, encoder: Encoder
) -> tuple[_engine.Datum, tuple[int, ...]]:
    tokens, images = joined_chunks(_chunks(message), served, encoder)
    if not tokens:
        raise Refusal("its model_input is empty")
    needed = ("target_tokens", *(() if loss == "cross_entropy" else _OF_SAMPLES))
    known = (*needed, "weights", *(["sequence_ratio_mask"] if loss == "gspo" else []))
    given = message.loss_fn_inputs
    if stray := next(
        (name for name in (*given, *message.head_loss_fn_inputs) if name not in known), None
    ):
        raise Refusal(f"the loss {loss} reads {', '.join(known)}, and not {brief(stray)}")
    if absent := next((name for name in needed if name not in given), None):
        raise Refusal(f"the loss {loss} needs {absent} among its loss_fn_inputs")

    arrays = {name: _array(name, tensor, len(tokens)) for name, tensor in given.items()}
    targets = arrays.pop("target_tokens")
    if targets.dtype.kind != "i":
        raise Refusal("target_tokens must be integers")
    for name, array in arrays.items():
        if array.shape != targets.shape:
            raise Refusal(f"{name} has the shape {array.shape}, but target_tokens {targets.shape}")
        if not np.isfinite(array).all():
            raise Refusal(f"{name} has a value that is not finite")
    values = {name: torch.tensor(x.ravel(), dtype=torch.float32) for name, x in arrays.items()}
    logprobs, advantages = (values.get(name, torch.zeros(targets.size)) for name in _OF_SAMPLES)
    is_sampled = ((logprobs != 0) | (advantages != 0)).float()
    datum = _engine.Datum(
        *(tokens, list(images), served.ids(targets.ravel().tolist(), "target_tokens")),
        weights=values.get("weights", torch.ones(targets.size)),
        logprobs=logprobs,
        advantages=advantages,
        ratio_mask=values.get("sequence_ratio_mask", is_sampled),
    )
    return datum, targets.shape


def _chunks(message: wire.Datum) -> Iterator[Chunk]:
    for chunk in message.model_input:
        if chunk.HasField("encoded_text"):
            if len(chunk.encoded_text.tokens) % 4:
                raise Refusal("a chunk's bytes are not whole token ids")
            yield np.frombuffer(chunk.encoded_text.tokens, np.int32).tolist()
        elif chunk.HasField("image") and not chunk.image.HasField("override_dimensions"):
            is_counted = chunk.image.HasField("expected_tokens")
            yield ImageChunk(chunk.image.data, chunk.image.expected_tokens if is_counted else None)
        else:
            raise refuse_chunk("audio, a pointer or a resized image")


def _array(name: str, tensor: wire.Tensor, positions: int) -> Any:
    """[positions], or [positions, K]."""
    shape = tuple(tensor.shape) or (positions,)
    if shape[0] != positions or len(shape) > 2 or not 0 < math.prod(shape[1:]) <= MOST_TARGETS_EACH:
        raise Refusal(
            f"{name} has the shape {brief(shape)}, but needs ({positions},), one value for each "
            f"input, or ({positions}, K) with K up to {MOST_TARGETS_EACH}"
        )
    try:
        dtype = _DTYPES[tensor.dtype]
        if not tensor.HasField("sparse_csr"):
            return np.frombuffer(tensor.dense, dtype).reshape(shape)
        sparse = tensor.sparse_csr
        edges, columns = (
            torch.tensor(np.frombuffer(x, np.int64))
            for x in (sparse.crow_indices, sparse.col_indices)
        )
        values = torch.tensor(np.frombuffer(sparse.values, dtype))
        matrix = torch.sparse_csr_tensor(edges, columns, values, shape, check_invariants=True)
        return matrix.to_dense().numpy()
    except (KeyError, ValueError, RuntimeError):
        raise Refusal(f"the bytes of {name} are no float32 or integer array of {shape}") from None
