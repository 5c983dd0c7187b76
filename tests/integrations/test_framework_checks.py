"""The adapters against releases that lack a hook, made by taking it out of the installed one in a fork."""

import ast
import re
import tomllib
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
from packaging.requirements import Requirement

import mithril_ckpt as mc
from mithril_ckpt.integrations import framework_checks

REPOSITORY = Path(__file__).parents[2]
ADAPTERS = ("dcp", "lightning", "torchft", "transformers")


def _build(adapter, folder):
    module = import_module(f"mithril_ckpt.integrations.{adapter}")
    if adapter == "lightning":
        module.MithrilCheckpoint(folder / "run")
    elif adapter == "torchft":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MITHRIL_HOST", "127.0.0.1")
            module.Transport().shutdown()
    else:
        with mc.Checkpointer(folder / "run") as ckpt:
            if adapter == "dcp":
                module.MithrilWriter(ckpt, 1), module.MithrilReader(ckpt)
            else:
                args = resolve_name("transformers:TrainingArguments")(str(folder / "out"), use_cpu=True)
                module.MithrilTrainer(resolve_name("torch.nn:Linear")(1, 1), args, checkpointer=ckpt)


def _build_on_another_release(adapter, folder, without=(), **versions):
    for path in without:
        owner, _, name = path.rpartition(".")
        delattr(resolve_name(owner), name)
    for package, version in versions.items():
        import_module(package).__version__ = version
    _build(adapter, folder)
    return {}


@pytest.fixture
def build(zygote, tmp_path):
    zygote.load(*(f"mithril_ckpt.integrations.{name}" for name in ADAPTERS))
    launch = zygote.launcher(__name__, "_build_on_another_release")
    return lambda adapter, *without, **versions: launch(1, adapter, tmp_path, without, **versions)[0]


@pytest.mark.parametrize(
    ("adapter", "package", "without", "named"),
    [
        (
            "transformers",
            "transformers",
            ["transformers.Trainer._finalize_training", "transformers.Trainer.store_flos"],
            "Trainer._finalize_training, Trainer.store_flos",
        ),
        (
            "lightning",
            "lightning",
            ["lightning.pytorch.loops._FitLoop._load_combined_loader_states"],
            "_FitLoop._load_combined_loader_states",
        ),
        (
            "lightning",
            "lightning",
            ["lightning.pytorch.callbacks.early_stopping.EarlyStoppingReason"],
            "EarlyStoppingReason",
        ),
        ("dcp", "torch", ["torch.distributed.checkpoint.staging.AsyncStager.stage"], "stage"),
        (
            "torchft",
            "torchft",
            ["torchft.checkpointing.transport.CheckpointTransport.shutdown"],
            "CheckpointTransport.shutdown",
        ),
    ],
)
def test_missing_hooks_are_named_with_both_releases(build, adapter, package, without, named):
    message = rf"{package} 1\.2\.3 lacks \S*{re.escape(named)}, .* tested with {package} \d+\.\d+"
    with pytest.raises(mc.InvalidArgument, match=message):
        build(adapter, *without, **{package: "1.2.3"})


@pytest.mark.parametrize(
    ("adapter", "package", "release"),
    [
        ("transformers", "transformers", "5.100.0.dev0"),
        ("transformers", "accelerate", "1.2.0"),
        ("lightning", "lightning", "2.60.0"),
        ("dcp", "torch", "3.0.0a0+git1234"),
        ("torchft", "torchft", "2027.1.5"),
    ],
)
def test_only_an_untested_release_is_warned_of(build, adapter, package, release):
    assert build(adapter)["warnings"] == []
    (warning,) = set(build(adapter, **{package: release})["warnings"])
    assert f"tested with {package} " in warning and f"this is {release}" in warning


def _build_with_a_wrapped_init(adapter, folder, path, **versions):
    """As a logging library patches it, without functools.wraps."""
    kind = resolve_name(path)
    original = kind.__init__
    kind.__init__ = lambda self, *args, **kwargs: original(self, *args, **kwargs)
    return _build_on_another_release(adapter, folder, **versions)


@pytest.mark.parametrize(
    ("adapter", "path", "field"),
    [
        ("transformers", "transformers:Trainer", "callback_handler"),
        ("lightning", "lightning.pytorch:Trainer", "_signal_connector"),
    ],
)
def test_fields_are_looked_for_only_in_an_untested_release(zygote, build, tmp_path, adapter, path, field):
    launch = zygote.launcher(__name__, "_build_with_a_wrapped_init")
    assert launch(1, adapter, tmp_path, path)[0]["warnings"] == []
    with pytest.raises(mc.InvalidArgument, match=rf"lacks .*Trainer\.{field},"):
        launch(1, adapter, tmp_path, path, **{adapter: "1.2.3"})


def test_a_tested_release_must_still_have_its_methods(build):
    with pytest.raises(mc.InvalidArgument, match=r"lacks Trainer\.store_flos, which"):
        build("transformers", "transformers.Trainer.store_flos")


def test_a_new_override_is_checked_without_being_listed():
    class Adapter(ast.NodeVisitor):
        def visit(self, node): ...

        @framework_checks.own
        def helper(self): ...

        def _added_later(self): ...

    with pytest.raises(mc.InvalidArgument, match=r"lacks NodeVisitor\._added_later, which"):
        framework_checks.Framework("pytest", ("0.0", "99.0"), {}).check(Adapter)


def _unlisted(adapter):
    """The names in an adapter's source that a listed class has, or that are private and not our own."""
    files = list(Path(framework_checks.__file__).parent.glob(f"{adapter}*.py"))
    modules = [import_module(f"mithril_ckpt.integrations.{file.stem}") for file in files]
    values = [value for module in modules for value in vars(module).values()]
    uses = [
        use for value in values if isinstance(value, framework_checks.Framework) for use in value.uses.items()
    ]
    known = {name.lstrip(".") for path, names in uses for name in names.split()}
    classes = [resolve_name(path) for path, _ in uses if ":" in path and "DataLoader" not in path]
    attributes, strings = set(), set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                known.add(name)
            case ast.Attribute(attr=name):
                attributes.add(name)
            case ast.Constant(str(name)) if name.isidentifier():  # As in `replaced(loop, "advance", ...)`.
                strings.add(name)
    theirs = {name for name in attributes | strings if re.match("_[a-z]", name)}
    theirs |= {name for name in attributes if any(framework_checks.has(kind, name) for kind in classes)}
    theirs |= {name for name in strings if any(callable(getattr(kind, name, None)) for kind in classes)}
    return {"names": {name for name in theirs - known if not name.startswith("__")}}


_OF_TORCH = (
    "_forward_pre_hooks _metadata _parameters _tensor_name _version cpu data dtype named_modules parameters"
)


@pytest.mark.parametrize(
    ("adapter", "namesakes"),
    [
        ("dcp", {"_getframe"}),
        ("lightning", {"fit", "restore", "scheduler", "trainer", *_OF_TORCH.split()}),
        ("torchft", {"_local_tensor", "_make"}),
        ("transformers", {"save", "step"}),
    ],
)
def test_whatever_an_adapter_wraps_or_calls_is_listed(zygote, build, adapter, namesakes):
    """`namesakes` are names of other things, which a listed class happens to have as well."""
    assert zygote.launcher(__name__, "_unlisted")(1, adapter)[0]["names"] == namesakes


def test_no_extra_holds_a_framework_back_and_our_own_installs_are_pinned():
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = [Requirement(line) for name, lines in extras.items() if name != "dev" for line in lines]
    # The exceptions keep out only those releases with which torchtitan crashes and torchft does not import.
    assert [str(each) for each in wanted if "999" not in each.specifier] == [
        "tokenizers<1",
        "opentelemetry-sdk<1.46",
    ]
    pinned = {Requirement(line).name for line in (REPOSITORY / "constraints.txt").read_text().split()}
    assert pinned >= {"accelerate", "lightning", "torch", "torchft", "transformers"}
