"""Folders of torch.distributed.checkpoint (DCP), written and read in one process."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.utils import _create_file_view
from torch.overrides import TorchFunctionMode

from mithril_ckpt.convert.dcp_keys import nested
from mithril_ckpt.convert.mapped_files import MappedFiles, Shard, has_our_byte_order
from mithril_ckpt.convert.per_rank import NOTE, note_of
from mithril_ckpt.convert.selection import ExportSelection, in_order, picklable
from mithril_ckpt.errors import Damaged, InvalidArgument, UnsupportedState
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.restore.saved_state import SavedTensor
from mithril_ckpt.state.tensors import PLAIN, order_of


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


def read_dcp(folder: Path, files: MappedFiles | None = None) -> dict[Any, Any]:
    """Unpickles, and so runs whatever the folder's author put there. Tensors stay in `files`, if they can."""
    reader = dcp.FileSystemReader(folder)
    metadata = reader.read_metadata()
    mapped: dict[str, torch.Tensor] = {}
    loaded: dict[str, Any] = {}
    for name, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, dcp.TensorStorageMetadata):
            loaded[name] = None
        elif files and (tensor := _mapped(folder, metadata, name, files)) is not None:
            mapped[name] = tensor
        else:
            loaded[name] = torch.empty(stored.size, dtype=stored.properties.dtype)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    tensors = [name for name, value in loaded.items() if value is not None]
    with _in_one_process(), _StrideRecorder() as orders:
        dcp.load(loaded, storage_reader=reader, planner=planner, no_dist=True)
    for name in tensors:
        loaded[name] = in_order(loaded[name], orders.of(loaded[name]))
    flat = {name: (mapped if name in mapped else loaded)[name] for name in metadata.state_dict_metadata}
    paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    return nested(flat, paths)


def _mapped(folder: Path, metadata: Any, name: str, files: MappedFiles) -> torch.Tensor | None:
    """None for what only torch's reader can read, such as a compressed tensor."""
    stored, shards = metadata.state_dict_metadata[name], list[Shard]()
    for chunk in stored.chunks:
        if chunk.sizes.numel():
            tensor = _mapped_shard(folder, metadata.storage_data[MetadataIndex(name, chunk.offsets)], files)
            if tensor is None or (tensor.shape, tensor.dtype) != (chunk.sizes, stored.properties.dtype):
                return None
            shards.append(Shard(tuple(chunk.offsets), tensor))
    if not shards or sum(shard.tensor.numel() for shard in shards) != stored.size.numel():
        return None
    return shards[0].tensor if len(shards) == 1 else files.join(tuple(stored.size), shards)


def _mapped_shard(folder: Path, place: Any, files: MappedFiles) -> torch.Tensor | None:
    """Each is a `torch.save` file inside a larger one. A load to the meta device says where its bytes are."""
    if getattr(place, "transform_descriptors", None):
        return None
    with open(path := folder / place.relative_path, "rb") as file:
        archive: Any = _create_file_view(file, place.offset, place.length)
        if not has_our_byte_order(archive):
            return None
        form = torch.load(archive, map_location="meta", weights_only=True)
    if type(form) not in PLAIN or form.layout is not torch.strided or form.is_conj() or form.is_neg():
        return None
    if (offset := getattr(form.untyped_storage(), "_checkpoint_offset", None)) is None:
        return None
    start, nbytes = place.offset + offset, form.untyped_storage().nbytes()
    if offset + nbytes > place.length:
        raise Damaged(f"{path} is damaged: a tensor in it lacks some of its bytes")
    memory = files.storage(path)[start : start + nbytes]
    return torch.empty(0, dtype=form.dtype).set_(memory, form.storage_offset(), form.shape, form.stride())
