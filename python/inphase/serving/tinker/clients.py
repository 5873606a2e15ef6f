"""A training client's requests, each of which runs in its turn."""

import asyncio
import math
import shutil
from collections.abc import Awaitable, Callable

import pyrage
from tinker import types

from inphase import _engine
from inphase.runtime.messages import brief
from inphase.serving.requests import Refusal
from inphase.serving.tinker.datums import Pass
from inphase.serving.tinker.futures import Result, Turns
from inphase.serving.tinker.learners import Learner
from inphase.serving.tinker.snapshots import Snapshots
from inphase.serving.tinker.store import EXTERNAL, SAMPLER, STATE, Place, Run, Store


class Client:
    def __init__(self, run: Run, learner: Learner, store: Store, snapshots: Snapshots) -> None:
        self.run = run
        self.turns = Turns(on_gap=self._lose_gradient)
        self._learner = learner
        self._store = store
        self._snapshots = snapshots
        self._has_lost_gradient = False

    async def take_pass(self, read: Callable[[], Awaitable[Pass]], backward: bool) -> Result:
        try:
            work = await read()
            return work.answer(await self._learner.run(work, backward))
        except Exception:
            self._has_lost_gradient |= backward
            raise

    async def optim_step(self, asked: types.OptimStepRequest) -> Result:
        """Clients send this without waiting for their passes, so it must not step on a part."""
        try:
            lr, settings = _adamw(asked.optim_params)
            if self._has_lost_gradient:
                raise Refusal("a forward_backward of this step failed")
        except Refusal as cause:
            self._has_lost_gradient = False
            await self._learner.zero_grad()
            raise Refusal(
                f"{cause}, so the weights are unchanged and the gradient is cleared; "
                "repeat the step"
            ) from None
        report = await self._learner.update(lr, settings)
        if not report.applied:
            raise Refusal("the gradient was not finite, so it is cleared and the weights unchanged")
        return {"metrics": {"unclipped_grad_l2:mean": report.grad_norm}}

    async def save_state(self, asked: types.SaveWeightsRequest) -> Result:
        place = self._new_place(STATE, asked.path, asked.overwrite)
        await self._learner.save(self._store.folder(place), with_optimizer=True)
        await asyncio.to_thread(self._store.annotate, place, asked.user_metadata)
        return {"type": "save_weights", "path": str(place)}

    async def save_for_sampler(self, name: str, user_metadata: dict[str, str] | None) -> Result:
        place = self._new_place(SAMPLER, name)
        await self._learner.save(self._store.folder(place), with_optimizer=False)
        await asyncio.to_thread(self._store.annotate, place, user_metadata)
        await self._snapshots.add(place, await self._learner.snapshot())
        return {"type": "save_weights_for_sampler", "path": str(place)}

    async def share_with_sampler(self, sampler: str) -> Result:
        await self._snapshots.add(sampler, await self._learner.snapshot())
        return {"type": "save_weights_for_sampler", "sampling_session_id": sampler}

    async def save_external(self, asked: types.SaveWeightsExternalRequest) -> Result:
        place, staged = self._new_place(EXTERNAL, asked.path), self._store.new_scratch()
        keys = asked.age_encryption_recipients or []
        try:
            recipients = [pyrage.x25519.Recipient.from_str(key) for key in keys]
        except pyrage.RecipientError:
            raise Refusal(f"a recipient must be an X25519 key of age, got {brief(keys)}") from None

        def finish() -> None:
            for file in list(staged.iterdir()) if recipients else ():
                pyrage.encrypt_file(str(file), f"{file}.age", recipients)
                file.unlink()
            self._store.move_in(staged, self._store.folder(place))

        try:
            await self._learner.save(staged, with_optimizer=False)
            await asyncio.to_thread(finish)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return {"type": "save_weights_external", "path": str(place)}

    def _new_place(self, kind: str, name: str | None, may_exist: bool = False) -> Place:
        place = Place(self.run.id, kind, name or "")
        if not may_exist and self._store.folder(place).exists():
            raise Refusal(f"{place} exists already; choose another name")
        return place

    def _lose_gradient(self) -> None:
        self._has_lost_gradient = True


def _adamw(given: object) -> tuple[float, _engine.AdamW]:
    if not isinstance(given, types.AdamParams):
        raise Refusal("this server's only optimizer is AdamW")
    values = given.model_dump()
    for name, value in values.items():
        limit = 1 if name.startswith("beta") else math.inf
        if not 0 <= value < limit:
            raise Refusal(f"{name} must be at least 0 and below {limit}, got {value}")
    if given.eps < 1e-30:
        raise Refusal(f"eps must be at least 1e-30, got {given.eps}")
    numbers = given.beta1, given.beta2, given.eps, given.weight_decay, given.grad_clip_norm
    return given.learning_rate, _engine.AdamW(*numbers)
