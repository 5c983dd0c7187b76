"""Where a script's own loop stands: its epoch, its loaders, its accumulation and its generators.

A restarted script runs its setup and the top of its epoch again, and either may draw random numbers or read a
loader. So a restored position waits until the loop is where it was saved: at the next batch of a loader that
was being read, or else at the top of the next epoch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.integrations.accelerate_loader import SHARED, Pass, Place, PreparedLoader
from mithril_ckpt.integrations.loader_generators import Generators

Record = dict[str, Any]
_END = object()


class LoopPosition:
    """A position is two records: one that the ranks share, and this rank's own. It belongs to the loop."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        prepared = enumerate(accelerator._dataloaders)
        self._loaders = [PreparedLoader(one, f"loader {at}") for at, one in prepared]
        self._generators = Generators({k: part for one in self._loaders for k, part in one.parts.items()})
        self._updates = 0  # Backward passes and optimizer steps, to tell training from an evaluation.
        self._passes: dict[PreparedLoader, Pass] = {}  # Those that are open.
        self._epoch: int | None = None  # Until `epochs` is used.
        self._is_in_epoch = False
        self._epoch_has_trained = False
        self._at_top: Any = None  # The progress at the top of the epoch.
        self._trained: list[int] = []  # The loaders of this epoch's finished training passes, by number.
        self._waiting: tuple[Record, Record] | None = None  # Restored, and the loop is not there yet.
        self._to_pass_over: list[int] = []  # Of its `trained`.
        self._to_resume: dict[PreparedLoader, Place] = {}
        self._at_save: tuple[Any, list[Pass]] | None = None  # Until the loop is where a resume would begin.

    @contextmanager
    def watching(self) -> Iterator[None]:
        accelerator, backward = self._accelerator, self._accelerator.backward

        @wraps(backward)
        def noted_backward(*args: Any, **kwargs: Any) -> Any:
            self._note_update()
            return backward(*args, **kwargs)

        with ExitStack() as undo:
            undo.callback(setattr, accelerator, "backward", backward)
            accelerator.backward = noted_backward
            for optimizer in (one.optimizer for one in accelerator._optimizers):
                if hasattr(optimizer, "_optimizer_step_post_hooks"):  # DeepSpeed's has none.
                    undo.enter_context(optimizer.register_step_post_hook(self._note_update))
            for one in self._loaders:
                undo.enter_context(one.iterating_by(partial(self._batches, one)))
            yield

    def epochs(self, total: int) -> Iterator[int]:
        self._epoch = self._epoch or 0
        while self._epoch < total:
            if self._waiting and not self._is_mid_pass():
                self._arrive()
            elif self._waiting and (states := self._waiting[1].get("top")):
                self._generators.set(states)  # What the top of the epoch draws may be used all through it.
            self._is_in_epoch, self._trained = True, []
            self._at_top = self._progress(self._generators.states())
            try:
                yield self._epoch
                self._check_epochs_end()
            finally:
                self._epoch += 1
                self._is_in_epoch = self._epoch_has_trained = False
                self._at_save = None
        if self._waiting and self._epoch == total and not self._is_mid_pass():
            self._arrive()

    def describe(self) -> tuple[Record, Record]:
        if self._waiting:
            return self._waiting
        accelerator, states = self._accelerator, self._generators.states()
        gradients = None if accelerator.sync_gradients else self._gradients()
        places = list(map(self._place_of, self._loaders))
        is_mid_pass = bool(self._passes or self._to_resume)
        ends_epoch = self._epoch_has_trained and not is_mid_pass
        if self._passes or ends_epoch:
            self._at_save = self._progress(states), list(self._passes.values())
        elif self._is_in_epoch and not is_mid_pass and self._progress(states) != self._at_top:
            warn(
                "this epoch has not trained yet, so a resume begins at its top, and repeats what came before "
                "save(). To be exact, call save() first or last in an epoch."
            )
        shared = {
            "world": accelerator.num_processes,
            "epoch": None if self._epoch is None else self._epoch + ends_epoch,
            "trained": [] if ends_epoch or not self._is_in_epoch else self._trained,
            "accumulation": [accelerator.step, accelerator.gradient_accumulation_steps],
            "active": self._active_loaders(),
            "loaders": [{key: place[key] for key in SHARED if key in place} for place in places],
        }
        own = [{key: value for key, value in place.items() if key not in SHARED} for place in places]
        top = self._at_top[0] if self._is_in_epoch and is_mid_pass else None
        return shared, {"generators": states, "top": top, "gradients": gradients, "loaders": own}

    def resume(self, shared: Record, own: Record | None) -> None:
        self._waiting = shared, _ = self._fitted(shared, own)
        self._epoch, self._to_pass_over = shared["epoch"], list(shared["trained"])
        if self._epoch is None and not self._is_mid_pass():
            self._arrive()

    def _note_update(self, *_: object) -> None:
        self._updates += 1
        self._epoch_has_trained = self._is_in_epoch
        if self._waiting:
            warn(
                "training has begun before the loop reached the place where the restored step was saved, so "
                "the resume is not exact. Read the same loaders, inside `for epoch in ckpt.epochs(n)` if the "
                "run did."
            )
            self._arrive()

    def _batches(self, loader: PreparedLoader) -> Iterator[Any]:
        """In place of the loader's `__iter__`."""
        number = self._loaders.index(loader)
        if self._waiting and (self._is_in_epoch or self._epoch is None):
            if number in self._to_pass_over:
                self._to_pass_over.remove(number)
                return
            places = self._waiting[0]["loaders"]
            if number < len(places) and places[number]["done"] is not None:
                self._arrive()
                self._epoch_has_trained = self._is_in_epoch
        is_resumed = loader in self._to_resume
        current, outer, updates = self._open_pass(loader), self._passes.get(loader), self._updates
        try:
            while True:
                self._passes[loader], states = current, self._generators.states()
                if self._at_save and (current in self._at_save[1] or not self._at_save[1]):
                    self._check_nothing_followed(states)
                loader.before_fetch(current, states)
                if (batch := next(current.batches, _END)) is _END:
                    return
                current.place["done"] += 1
                yield batch
        finally:
            has_trained = self._updates > updates or is_resumed
            if self._passes.get(loader) is current:
                del self._passes[loader]
                if outer and not has_trained:  # An evaluation on the training data, inside a pass over it.
                    self._passes[loader] = outer
            if has_trained and self._is_in_epoch and not self._passes:
                self._trained = [*self._trained, number]

    def _open_pass(self, loader: PreparedLoader) -> Pass:
        if (place := self._to_resume.pop(loader, None)) is None:
            return loader.begin(self._generators)
        state = self._accelerator.gradient_state
        active = state.dataloader_references
        with self._generators.kept():
            resumed = loader.resume(place, self._generators)
        state.dataloader_references = active
        return resumed

    def _place_of(self, loader: PreparedLoader) -> Place:
        if current := self._passes.get(loader):
            return loader.in_pass(current)
        return self._to_resume.get(loader) or loader.between_passes()

    def _active_loaders(self) -> list[int]:
        """The last of them ends an accumulation with its last batch. Accelerate keeps one after a `break`."""
        numbers = {id(one.loader): at for at, one in enumerate(self._loaders)}
        active = [one for one in self._accelerator.gradient_state.dataloader_references if one is not None]
        if any(id(one) not in numbers for one in active):
            warn(
                "a loader is being read whose place is not saved. Prepare it before MithrilCheckpoint is "
                "made, and remove skip_first_batches: the prepared loader resumes by itself."
            )
        return [numbers[id(one)] for one in active if id(one) in numbers]

    def _parameters(self) -> dict[str, Any]:
        models = enumerate(self._accelerator._models)
        return {f"{at}.{name}": one for at, model in models for name, one in model.named_parameters()}

    def _gradients(self) -> dict[str, Any]:
        if (kind := self._accelerator.distributed_type.name) in ("FSDP", "DEEPSPEED"):
            raise InvalidArgument(
                f"{'FSDP2' if kind == 'FSDP' else 'DeepSpeed'} keeps the gradients of an unfinished "
                "accumulation where they cannot be saved. Save only `if accelerator.sync_gradients`."
            )
        return {name: one.grad for name, one in self._parameters().items() if one.grad is not None}

    def _is_mid_pass(self) -> bool:
        assert self._waiting
        return any(place["done"] is not None for place in self._waiting[0]["loaders"])

    def _fitted(self, shared: Record, own: Record | None) -> tuple[Record, Record]:
        """The position for these ranks and these loaders. Warns of what does not carry over."""
        world, every = self._accelerator.num_processes, self._accelerator.gradient_accumulation_steps
        saved, is_resized = shared["loaders"], shared["world"] != world or own is None
        own = own or {"generators": None, "gradients": None, "loaders": [{}] * len(saved)}
        if len(saved) != len(self._loaders):
            warn(f"the step has {len(saved)} loaders and the script {len(self._loaders)}; they go in order")
        places, privates = [], []
        for loader, place, private in zip(self._loaders, saved, own["loaders"], strict=False):
            if is_resized or place["size"] != loader.size:
                private = {key: private[key] for key in private.keys() & {"start"}}
                place = _rescaled(loader, place)
            places.append(place)
            privates.append(private)
        step, saved_every = shared["accumulation"]
        if is_resized or saved_every != every:
            if own["gradients"] is not None:
                warn("the step was saved in the middle of an accumulation, whose gradients are now left out")
            step, own = 0, own | {"gradients": None}
        fitted = {"world": world, "accumulation": [step, every], "loaders": places}
        return shared | fitted, own | {"loaders": privates}

    def _arrive(self) -> None:
        assert self._waiting
        (shared, own), self._waiting = self._waiting, None
        accelerator, loaders = self._accelerator, self._loaders
        with self._generators.kept():
            for loader, place, private in zip(loaders, shared["loaders"], own["loaders"], strict=False):
                if place["done"] is None:
                    loader.go_between_passes(place | private)
                else:
                    self._to_resume[loader] = place | private
        self._trained, accelerator.step = shared["trained"], shared["accumulation"][0]
        active = [loaders[at].loader for at in shared["active"] if at < len(loaders)]
        accelerator.gradient_state.dataloader_references = [None, *active]
        accelerator.gradient_state._set_sync_gradients(own["gradients"] is None)
        for name, parameter in self._parameters().items() if own["gradients"] else ():
            if name in own["gradients"]:
                parameter.grad = own["gradients"][name].to(parameter)
        if own["generators"]:
            self._generators.set(own["generators"])

    def _progress(self, states: dict[str, Any]) -> Any:
        """What the usual end of a batch or an epoch changes: by an evaluation, or by a scheduler's step."""
        schedulers = self._accelerator._schedulers
        return states, self._updates, [getattr(one.scheduler, "last_epoch", None) for one in schedulers]

    def _check_nothing_followed(self, states: dict[str, Any]) -> None:
        assert self._at_save
        (saved, passes), self._at_save = self._at_save, None
        if saved != self._progress(states):
            unit = "batch" if passes else "epoch"
            warn(
                f"after save() and before the next {unit}, the loop read a loader, drew random numbers, "
                f"trained or stepped a scheduler. A resume goes on at the next {unit} and misses that: call "
                "save() last."
            )

    def _check_epochs_end(self) -> None:
        if not self._at_save:
            return
        if not (passes := self._at_save[1]):
            self._check_nothing_followed(self._generators.states())
        elif all(one in self._passes.values() for one in passes):
            warn(
                "a step was saved at the end of an epoch while an iterator over a loader was still open, so "
                "a resume would enter that epoch again. Save inside the loop over the batches."
            )


def _rescaled(loader: PreparedLoader, place: Place) -> Place:
    """After as many samples as before, or the most whole batches below that."""
    done = place["done"]
    if done is not None:
        done = done * place["size"]["samples_per_step"] // loader.size["samples_per_step"]
        warn(
            f"the number of ranks, the batch size or the length of {loader.name} has changed, so the resume "
            f"is not exact. Its epoch goes on after {done} batches in place of {place['done']}."
        )
    return place | {"size": loader.size, "done": done}
