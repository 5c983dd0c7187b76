"""`mithril cp`, `export` and `import`. The last two import torch, once the command line has been checked."""

from enum import StrEnum
from typing import Annotated

import typer

from mithril_ckpt.admin.copy import copy_step
from mithril_ckpt.admin.listing import identity
from mithril_ckpt.admin.wording import counted, size
from mithril_ckpt.cli import arguments
from mithril_ckpt.cli.output import print_result, progress_bar
from mithril_ckpt.cli.signals import stopping_cleanly
from mithril_ckpt.convert.atomic_output import local_path
from mithril_ckpt.convert.new_run import NewRun
from mithril_ckpt.convert.open_step import open_step
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.tiers.root import Root

Format = StrEnum("Format", "safetensors hf zarr dcp torch")
Dtype = StrEnum("Dtype", "bfloat16 float16 float32 float64")


def cp(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The run's folder or URL.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The folder or URL of the new run.")],
    step: arguments.StepOption = None,
    epoch: arguments.EpochOption = None,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    src_storage_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Like --storage-option, for SRC alone.")
    ] = None,
    dst_storage_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Like --storage-option, for DST alone.")
    ] = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Copy one step, with every rank's own state, to another root as a new run. Repeat it if it fails."""
    wanted, for_both = arguments.parse_step(step), storage_option or []
    options = arguments.parse_storage_options([*for_both, *(dst_storage_option or ())])
    sources = arguments.open_sources(source, [*for_both, *(src_storage_option or ())], local_dir)
    with stopping_cleanly(), progress_bar("copying") as advance:
        done = copy_step(sources, wanted, epoch, target, options, advance)
    result = {"root": done.root, **identity(done.copy), "ranks": done.ranks, "bytes": done.nbytes}
    result["source"] = {"root": sources.root.where, **identity(done.source)}
    line = f"Copied {done.source} ({counted(done.ranks, 'rank')}, {size(done.nbytes)}) to {done.root}"
    print_result(as_json, result, line)


def export(
    root: arguments.RootArgument,
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A new folder; a new file for torch or NAME.safetensors.")
    ],
    step: arguments.StepOption = None,
    epoch: arguments.EpochOption = None,
    key: Annotated[
        list[str] | None,
        typer.Option(help="Export only this key. By default all, but for safetensors model if it is there."),
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Cast floating-point tensors to this.")] = None,
    kind: Annotated[
        Format | None, typer.Option("--format", help="By default safetensors; torch for NAME.pt or NAME.pth.")
    ] = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest safetensors file, and so the memory needed.")
    ] = "2GB",
    merge: Annotated[
        bool, typer.Option("--merge", help="For hf: fold a PEFT adapter into its base.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For hf: the model's folder or hub id, if the step lacks it."),
    ] = None,
    architecture: Annotated[
        str | None, typer.Option(metavar="CLASS", help="For hf: the trained class, if not that of --model.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For hf: a folder or hub id to take the tokenizer from."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="For hf: run the code that comes with the model.")
    ] = False,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Write a step as safetensors, a Hugging Face folder, Zarr, DCP or a torch.save file."""
    target, max_shard_bytes = local_path(out, "OUT"), arguments.parse_size(max_shard_size, "--max-shard-size")
    kind = kind or (Format.torch if target.suffix in (".pt", ".pth") else Format.safetensors)
    if key and len(key) > 1:
        raise InvalidArgument(
            "--key names one part of the state. Export each apart, or leave it out for all."
        )
    for_hf = {"merge": merge, "model": model, "architecture": architecture, "tokenizer": tokenizer}
    for_hf["trust-remote-code"] = trust_remote_code
    if kind != Format.hf and (given := next(filter(for_hf.get, for_hf), None)):
        raise InvalidArgument(f"--{given} is only for --format hf. Add that, or leave it out.")
    only_key, cast_to = key[0] if key else None, dtype and dtype.value
    sources = arguments.open_sources(root, storage_option, local_dir)
    from mithril_ckpt.convert.export import export as export_step
    from mithril_ckpt.convert.hf_export import HfOptions, export_hf

    with (
        stopping_cleanly(),
        open_step(sources, arguments.parse_step(step), epoch) as opened,
        progress_bar("exporting") as advance,
    ):
        if kind == Format.hf:
            options = HfOptions(merge, model, architecture, tokenizer, trust_remote_code)
            done = export_hf(opened, target, only_key, cast_to, max_shard_bytes, options, advance)
        else:
            done = export_step(opened, target, kind.value, only_key, cast_to, max_shard_bytes, advance)
    taken, tensors, nbytes = done
    what = opened.snapshot if taken is None else f"{taken} of {opened.snapshot}"
    result = {"out": str(target), "format": kind, "key": taken, "tensors": tensors, "bytes": nbytes}
    line = f"Exported {what} as {kind} ({counted(tensors, 'tensor')}, {size(nbytes)}) to {target}"
    print_result(as_json, identity(opened.snapshot) | result, line)


def import_(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A safetensors file or folder, a torch.save file, or a DCP folder."
        ),
    ],
    root: Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL of the new run.")],
    step: Annotated[
        int | None, typer.Option(min=0, max=MAX_STEP, help="The step's number. By default 0, or a Trainer's.")
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(help="Put everything under this key. Bare weights go under model by default."),
    ] = None,
    strip_prefix: Annotated[
        str, typer.Option(metavar="PREFIX", help="Remove this from the weights' names, such as 'module.'.")
    ] = "",
    architecture: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The Transformers class, if not that of config.json.")
    ] = None,
    as_stored: Annotated[
        bool, typer.Option("--as-stored", help="Take just a Hugging Face folder's weights, unconverted.")
    ] = False,
    trust_pickle: Annotated[
        bool, typer.Option("--trust-pickle", help="Read a DCP folder, which can run its author's code.")
    ] = False,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Start a new run from a Hugging Face folder, or a safetensors, torch.save or DCP checkpoint."""
    origin, options = local_path(source, "SOURCE"), arguments.parse_storage_options(storage_option)
    target = NewRun(
        Root.at(root, options, timeout_s=DEFAULT_TIMEOUT_S), "mithril import", "Import into a new root."
    )
    target.check_vacant()
    from mithril_ckpt.convert.import_source import read_source
    from mithril_ckpt.convert.importing import save_as_run
    from mithril_ckpt.convert.mapped_files import MappedFiles

    with stopping_cleanly(), progress_bar("importing") as advance:
        files = MappedFiles()
        found = read_source(origin, files, step, key, strip_prefix, architecture, as_stored, trust_pickle)
        nbytes = save_as_run(found, files, target, advance)
    kind, step, keys = found.kind, found.step, list(map(str, found.states[0]))
    what = f"{', '.join(keys[:10])} from {kind} ({size(nbytes)})"
    result = {"root": target.where, "step": step, "format": kind, "keys": keys, "bytes": nbytes}
    print_result(as_json, result, f"Imported {what} as step {step} of {target.where}")
