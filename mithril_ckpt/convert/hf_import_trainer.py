"""Reads the rest of a Trainer's `checkpoint-N` folder, into the state that `MithrilTrainer` saves."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mithril_ckpt.convert.importing import read_foreign
from mithril_ckpt.convert.mapped_files import MappedFiles
from mithril_ckpt.errors import Damaged, InvalidArgument, UnsupportedState, warn
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.state.markers import PerRank, Replicated

_COUNTERS = "trainer_state.json"
_FILES = {"optim": "optimizer.pt", "sched": "scheduler.pt", "scaler": "scaler.pt"}
# What DeepSpeed, FSDP, XLA and SageMaker write in place of those.
_ENGINES = ("global_step*", "*_fsdp*", "optimizer_*", "optimizer.bin", "*-optimizer.pt", "optimizer.pt_*")
_WEIGHTS = ("*.safetensors", "pytorch_model.bin*", "adapter_model.bin")
# NumPy's generator is saved as an array, whose pickle names its builder differently before NumPy 2.
_REBUILD: Any = np.empty(0).__reduce__()[0]
_ARRAYS: list[Any] = [np.ndarray, np.dtype, type(np.dtype(np.uint32))]
_ARRAYS += [(_REBUILD, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]


def is_trainers(folder: Path) -> bool:
    """`save_state` also leaves the counters beside a finished model, which has nothing to resume."""
    has_more = folder.resolve().name.startswith("checkpoint-") or _names(
        folder, (*_FILES.values(), "rng_state*")
    )
    return (folder / _COUNTERS).is_file() and bool(has_more)


def check_has_weights(folder: Path) -> None:
    if not _names(folder, _WEIGHTS) and (sharded := _names(folder, _ENGINES)):
        raise InvalidArgument(
            f"{folder} has its weights only in DeepSpeed's or FSDP's own form ({', '.join(sharded)}). Merge "
            "them with zero_to_fp32.py or `accelerate merge-weights`, or resume from the folder with "
            "MithrilTrainer's train(resume_from_checkpoint=...)."
        )


def counters_in(folder: Path) -> dict[str, Any]:
    try:
        counters: dict[str, Any] = json.loads((folder / _COUNTERS).read_bytes())
        if type(step := counters["global_step"]) is not int or not 0 <= step <= MAX_STEP:
            raise ValueError(f"its global_step is {step!r}")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(
            f"cannot read {folder / _COUNTERS} ({error!r}). For the weights alone, pass --key model."
        ) from None
    return counters


def states_of(
    folder: Path, weights: dict[Any, Any], counters: dict[str, Any], files: MappedFiles
) -> list[dict[Any, Any]]:
    """One for each rank that trained, since each has random generators of its own."""
    shared = dict(weights)
    for key, name in _FILES.items():
        if (folder / name).is_file():
            try:
                shared |= read_foreign(
                    folder / name, key=key, strip_prefix="", trust_pickle=False, files=files
                )[1]
            except UnsupportedState as error:
                warn(f"{name} is left out: {error}")
    if sharded := _names(folder, _ENGINES):
        warn(f"these are in DeepSpeed's or FSDP's own form, and are left out: {', '.join(sharded)}")
    if lacking := [
        what for key, what in (("optim", "optimizer"), ("sched", "scheduler")) if key not in shared
    ]:
        warn(
            f"the step has no {' and no '.join(lacking)}. MithrilTrainer resumes from it only with "
            "strict=False, and starts what is missing anew."
        )
    if best := counters.get("best_model_checkpoint"):
        warn(
            f"the best checkpoint so far, {best}, is not brought as such: load_best_model_at_end loads only "
            "a later step that beats it"
        )
    generators = _generators(folder)
    if len(generators) > 1:
        shared = {key: Replicated(value) for key, value in shared.items()}
    shared["trainer"] = {
        # The Trainer would load that folder at the end, over a better step of this run.
        "state": json.dumps(counters | {"best_model_checkpoint": None}).encode(),
        "best_step": None,
        "world": len(generators),
        "impatience": _impatience(counters),
    }
    # A `fetch_rng` has the loader started before `rng` is set, as the Trainer's own resume does.
    positions = [{"rng": own, "fetch_rng": own, "evaluation_workers": []} for own in generators]
    return [shared | {"data": PerRank(position)} for position in positions or [{}]]


def _names(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    return sorted({path.name for pattern in patterns for path in folder.glob(pattern)})


def _impatience(counters: dict[str, Any]) -> int:
    saved = (counters.get("stateful_callbacks") or {}).get("EarlyStoppingCallback", {})
    newest = saved[-1] if isinstance(saved, list) else saved
    return int(newest.get("attributes", {}).get("early_stopping_patience_counter", 0))


def _generators(folder: Path) -> list[dict[str, Any]]:
    """By rank, as `RNG.state_dict` has them. None, unless those of all ranks can be read."""
    ranks = len(_names(folder, ("rng_state_*.pth",)))
    found = []
    for name in [f"rng_state_{rank}.pth" for rank in range(ranks)] or ["rng_state.pth"]:
        try:
            with torch.serialization.safe_globals(_ARRAYS):
                saved = torch.load(folder / name, map_location="cpu", weights_only=True)
            found.append(_as_ours(saved))
        except Exception as error:  # torch has many ways to refuse a bad file.
            why = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read safely"
            warn(f"{folder / name} {why}, so the step has no random generators and a resume is not exact")
            return []
    if others := saved.keys() - {"python", "numpy", "cpu", "cuda"}:
        warn(f"the random generators of {', '.join(sorted(others))} are left out")
    return found


def _as_ours(saved: dict[str, Any]) -> dict[str, Any]:
    generator = np.random.RandomState()
    generator.set_state(saved["numpy"])
    numpy: Any = generator.get_state(legacy=False)
    numpy["state"]["key"] = numpy["state"]["key"].astype("<u4").tobytes()
    ours = {"python": saved["python"], "numpy": numpy, "torch": saved["cpu"].numpy().tobytes()}
    if "cuda" in saved:
        # A rank saves those of all its node's devices. Each ends in its count of draws, and it drew from one.
        devices = [saved["cuda"]] if torch.is_tensor(saved["cuda"]) else saved["cuda"]
        states = [device.numpy().tobytes() for device in devices]
        ours["cuda"] = max(states, key=lambda state: int.from_bytes(state[-8:], "little"))
    return ours
