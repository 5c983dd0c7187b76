"""Folders of torch.distributed.checkpoint (DCP), written and read by torch's own code in one process."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItem
from torch.overrides import TorchFunctionMode

from mithril_ckpt.convert.dcp_keys import nested
from mithril_ckpt.convert.per_rank import NOTE, note_of
from mithril_ckpt.convert.selection import ExportSelection, in_order, picklable
from mithril_ckpt.errors import InvalidArgument, UnsupportedState
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.restore.saved_state import SavedTensor
from mithril_ckpt.state.tensors import order_of


class _LazyPlanner(dcp.DefaultSavePlanner):
    """Plans with tensors that have a shape but no bytes, and reads each when the writer comes to it."""

    def __init__(self, selection: ExportSelection) -> None:
        super().__init__()
        self._selection = selection
        self._unread: dict[int, tuple[torch.Tensor, SavedTensor]] = {}

    def stand_in(self, tensor: SavedTensor) -> torch.Tensor:
        hollow = torch.empty((), dtype=getattr(torch, tensor.dtype)).expand(tensor.shape)
        self._unread[id(hollow)] = hollow, tensor
        return hollow

    def resolve_data(self, write_item: WriteItem) -> Any:
        value = self.state_dict[write_item.index.fqn]
        if torch.is_tensor(value) and (value.layout is not torch.strided or value.is_quantized):
            name = write_item.index.fqn
            raise UnsupportedState(f"DCP cannot hold the sparse or quantized {name!r}. Use --format torch.")
        # DCP pickles some containers whole, such as tuples, with any tensors in them.
        return self.transform_object(write_item, picklable(value, self._read))

    def _read(self, value: Any) -> Any:
        return self._selection.strided(self._unread[id(value)][1]) if id(value) in self._unread else value


class _StrideRecorder(TorchFunctionMode):
    """DCP's files keep strides and its metadata does not, so they show only as its reader copies a shard."""

    def __init__(self) -> None:
        self._by_storage: dict[int, Shape] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and (order := order_of(args[1])):
            self._by_storage[args[0].untyped_storage().data_ptr()] = order
        return func(*args, **kwargs or {})

    def of(self, filled: torch.Tensor) -> Shape:
        return self._by_storage.get(filled.untyped_storage().data_ptr(), ())


@contextmanager
def _in_one_process() -> Iterator[None]:
    """Raises the failure itself, which DCP wraps in a BaseException."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except dcp.CheckpointException as error:
            failure = next(iter(error.failures.values()))[0]
            if type(failure) is RuntimeError and isinstance(failure.__context__, OSError):
                raise failure.__context__ from None
            raise failure from None


def write_dcp(selection: ExportSelection, folder: Path) -> None:
    planner = _LazyPlanner(selection)
    state = selection.tree(planner.stand_in)
    if not isinstance(state, dict):
        raise InvalidArgument("DCP holds a dict, and this key's value is none. Export the key above it.")
    # A file per tensor, because the writer keeps every tensor of a file in memory until it ends.
    writer = dcp.FileSystemWriter(
        folder, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0
    )
    try:
        with _in_one_process():
            dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)
    except ValueError as error:
        if "duplicated flatten key" not in str(error):
            raise
        raise UnsupportedState(f"two keys have one name in DCP ({error}). Use --format torch.") from None
    if private := selection.private_keys():
        (folder / NOTE).write_text(note_of(private))


def read_dcp(folder: Path) -> dict[Any, Any]:
    """Unpickles, and so runs whatever the folder's author put there."""
    reader = dcp.FileSystemReader(folder)
    metadata = reader.read_metadata()
    flat: dict[str, Any] = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype)
        if isinstance(stored, dcp.TensorStorageMetadata)
        else None
        for name, stored in metadata.state_dict_metadata.items()
    }
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    tensors = [name for name, value in flat.items() if value is not None]
    with _in_one_process(), _StrideRecorder() as orders:
        dcp.load(flat, storage_reader=reader, planner=planner, no_dist=True)
    for name in tensors:
        flat[name] = in_order(flat[name], orders.of(flat[name]))
    paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    return nested(flat, paths)
