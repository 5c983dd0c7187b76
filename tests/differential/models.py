"""Random modules. Every block takes and gives activations of the shape (batch, 4, width)."""

import bitsandbytes as bnb
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune
from torchao import quantization

TOKENS = 16


class Around(nn.Module):
    """Calls `call(inner, x)`, to fit any layer to the blocks' shape."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def on_images(*layers, dims=2):
    shape = (2,) * (dims - 1)
    return Around(nn.Sequential(*layers), lambda f, x: f(x.reshape(len(x), 4, *shape, -1)).reshape(x.shape))


def recurrent(layer):
    return Around(layer, lambda f, x: f(x)[0])


class Adapted(nn.Module):
    """A frozen layer with a trainable low-rank adapter."""

    def __init__(self, base, width):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, x):
        return self.base(x.detach()).to(x.dtype) + self.up(self.down(x))


class Counting(nn.Linear):
    """Its extra state changes what it computes."""

    def __init__(self, width):
        super().__init__(width, width)
        self.calls, self.recent = 0, None

    def forward(self, x):
        self.calls += 1
        before, self.recent = self.recent, x.detach().flatten()[: self.calls].clone()
        return super().forward(x) / self.calls + (0 if before is None else before.mean())

    def get_extra_state(self):
        return {"calls": self.calls, "recent": self.recent}

    def set_extra_state(self, state):
        self.calls, self.recent = state["calls"], state["recent"]


class Growing(nn.Module):
    """A memory bank that gains a row at each call, and makes room as it loads."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, width))

    def forward(self, x):
        self.bank = torch.cat([self.bank, x.detach()[0, :1]])
        return x + self.bank.mean(0)

    def _load_from_state_dict(self, state, prefix, *args):
        self.bank = torch.empty_like(state[prefix + "bank"])
        super()._load_from_state_dict(state, prefix, *args)


class LateBuffer(nn.Module):
    """Its buffer is None until the first call, and its load hook follows the checkpoint in that."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("first", None)
        self.register_load_state_dict_pre_hook(LateBuffer.follow)

    def follow(self, state, prefix, *args):
        self.first = torch.empty_like(state[prefix + "first"]) if prefix + "first" in state else None

    def forward(self, x):
        if self.first is None:
            self.first = x.detach().mean(0)
        return x - self.first


class Cached(nn.Linear):
    """Keeps something derived from its frozen bias, which a hook renews after a load."""

    def __init__(self, width):
        super().__init__(width, width)
        self.bias.requires_grad_(False)
        self.register_buffer("gain", self.bias.cos(), persistent=False)
        self.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "gain", None))

    def forward(self, x):
        self.gain = self.bias.cos() if self.gain is None else self.gain
        return super().forward(x) * self.gain

    def _apply(self, *args, **kwargs):
        super()._apply(*args, **kwargs)
        self.gain = self.bias.detach().cos()
        return self


class Resetting(nn.BatchNorm1d):
    """Starts afresh before it loads, so that nothing stale is left if a key is missing."""

    def _load_from_state_dict(self, *args):
        self.reset_running_stats()
        super()._load_from_state_dict(*args)

    def forward(self, x):
        return super().forward(x) + self.running_mean.sum()


class Odd(nn.Module):
    """Parameters with no dimension, no elements, no use, and buffers that are not floats."""

    def __init__(self, width):
        super().__init__()
        self.scalar, self.unused = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(3, 3))
        self.empty = nn.Parameter(torch.rand(0, 2), requires_grad=False)
        self.register_buffer("mask", torch.rand(width) > 0.3)
        self.register_buffer("order", torch.randperm(width))

    def forward(self, x):
        return (x * self.scalar * self.mask)[..., self.order]


class Sometimes(nn.Linear):
    """Like an expert that few batches reach, so its optimizer state starts late."""

    def forward(self, x):
        return super().forward(x) if torch.rand(()) < 0.4 else x


class Views(nn.Module):
    """Parameters that are slices of one tensor, and a buffer that views a parameter."""

    def __init__(self, width):
        super().__init__()
        flat = torch.randn(2 * width, width) / width
        self.even, self.odd = nn.Parameter(flat[::2]), nn.Parameter(flat[1::2])
        self.register_buffer("row", self.even.detach()[0])

    def forward(self, x):
        return x @ self.even + x @ self.odd + self.row


class Spectral(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, width, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.ifft(torch.fft.fft(x.float()) * self.filter).real.to(x.dtype)

    def _apply(self, *args, **kwargs):
        return self  # It stays complex.


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def hooked(width, there, back, rename="weight"):
    """A layer whose hooks store its weight in another form."""

    def save(module, state, prefix, metadata):
        state[prefix + rename] = there(state.pop(prefix + "weight").detach())

    def load(module, state, prefix, *args):
        state[prefix + "weight"] = back(state.pop(prefix + rename))

    layer = nn.Linear(width, width)
    layer.register_state_dict_post_hook(save)
    layer.register_load_state_dict_pre_hook(load)
    return layer


def tied(width):
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def observed(width):
    observer = MovingAveragePerChannelMinMaxObserver
    fake = FakeQuantize(
        observer, -128, 127, dtype=torch.qint8, qscheme=torch.per_channel_symmetric, ch_axis=1
    )
    return Around(fake, lambda f, x: f(x.float()).to(x.dtype))


def by_torchao(width, dtype, config):
    holder = nn.Sequential(nn.Linear(width, width, dtype=dtype))
    quantization.quantize_(holder, config)
    return Adapted(holder[0], width)


def by_bitsandbytes(width, kind, **options):
    with torch.random.fork_rng():  # As if pretrained: load_state_dict does not read the scales of 4 bits.
        torch.manual_seed(0)
        layer = kind(width, width, **options)
    return Adapted(layer.to("cpu"), width)  # Moving it is what quantises it.


def dynamic_int8(width):
    layers = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(width, width)))
    return Adapted(Around(layers, lambda f, x: f(x.float())), width)


def linear(width):
    return nn.Linear(width, width)


BLOCKS = {
    "linear": linear,
    "conv1d": lambda w: nn.Conv1d(4, 4, 3, padding=1, groups=2),
    "conv2d": lambda w: on_images(nn.Conv2d(4, 4, 3, padding=1)),
    "conv2d_norm": lambda w: on_images(nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Conv2d(6, 4, 1)),
    "conv3d": lambda w: on_images(nn.Conv3d(4, 4, 3, padding=1), dims=3),
    "conv_transposed": lambda w: on_images(nn.ConvTranspose2d(4, 4, 3, padding=1)),
    "batch_norm": lambda w: nn.BatchNorm1d(4, momentum=None),
    "instance_norm": lambda w: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "norms": lambda w: nn.Sequential(nn.LayerNorm(w), nn.GroupNorm(2, 4), nn.RMSNorm(w), nn.PReLU()),
    "lstm": lambda w: recurrent(nn.LSTM(w, w // 2, batch_first=True, bidirectional=True)),
    "gru": lambda w: recurrent(nn.GRU(w, w, batch_first=True)),
    "rnn": lambda w: recurrent(nn.RNN(w, w, 2, batch_first=True, dropout=0.2)),
    "attention": lambda w: Around(nn.MultiheadAttention(w, 2, add_bias_kv=True), lambda f, x: f(x, x, x)[0]),
    "transformer": lambda w: nn.TransformerEncoderLayer(w, 2, 8, batch_first=True),
    "dropout": lambda w: nn.Dropout(0.3),
    "tied": tied,
    "used_twice": lambda w: nn.Sequential(*[linear(w)] * 2),
    "symmetric": lambda w: parametrize.register_parametrization(linear(w), "weight", Symmetric()),
    "orthogonal": lambda w: parametrizations.orthogonal(linear(w), orthogonal_map="cayley"),
    "weight_norm": lambda w: parametrizations.weight_norm(linear(w)),
    "old_weight_norm": lambda w: nn.utils.weight_norm(linear(w)),
    "spectral_norm": lambda w: parametrizations.spectral_norm(linear(w)),
    "old_spectral_norm": lambda w: nn.utils.spectral_norm(linear(w)),
    "pruned": lambda w: prune.random_unstructured(linear(w), "weight", 0.3),
    "lazy": lambda w: nn.Sequential(nn.LazyLinear(w), nn.LazyBatchNorm1d()),
    "extra_state": Counting,
    "growing": Growing,
    "late_buffer": LateBuffer,
    "cached": Cached,
    "resetting": lambda w: Resetting(4),
    "odd": Odd,
    "sometimes": lambda w: Sometimes(w, w),
    "views": Views,
    "complex": Spectral,
    "renamed_by_hooks": lambda w: hooked(w, lambda t: t, lambda t: t, "kernel"),
    "transposed_by_hooks": lambda w: hooked(w, torch.t, torch.t),
    "negated_by_hooks": lambda w: hooked(w, torch.neg, torch.neg),
    "observed": observed,
    "dynamic_int8": dynamic_int8,
    "bnb_nf4": lambda w: by_bitsandbytes(w, bnb.nn.Linear4bit, quant_type="nf4"),
    "bnb_fp4": lambda w: by_bitsandbytes(w, bnb.nn.Linear4bit, compress_statistics=False),
    "bnb_int8": lambda w: by_bitsandbytes(w, bnb.nn.Linear8bitLt, has_fp16_weights=False),
}
TORCHAO_BLOCKS = {
    "torchao_int8": quantization.Int8WeightOnlyConfig,
    "torchao_int8_dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "torchao_intx": quantization.IntxWeightOnlyConfig,
    "torchao_float8": quantization.Float8WeightOnlyConfig,
}
WRAPPERS = {
    "bare": lambda module: module,
    "checkpointed": checkpoint_wrapper,
    "compiled": lambda module: torch.compile(module, backend="eager"),
}


class Net(nn.Module):
    def __init__(self, draws, width, dtype, resumed):
        super().__init__()
        front = draws.one("front", ("dense", "sparse", "tied", "max_norm"), plain=0.5)
        max_norm = 1.0 if front == "max_norm" else None
        self.embedding = nn.Embedding(TOKENS, width, sparse=front == "sparse", max_norm=max_norm)
        self.blocks = nn.ModuleList()
        for place in range(draws.one("blocks", (1, 2, 3))):
            name = draws.one(f"block{place}", [*BLOCKS, *TORCHAO_BLOCKS, *["conv2d"] * 5])
            if name == "old_weight_norm" and draws.flag("upgraded", 0.5) and resumed:
                name = "weight_norm"
            config = TORCHAO_BLOCKS.get(name)
            block = by_torchao(width, dtype, config()) if config else BLOCKS[name](width)
            self.blocks.append(WRAPPERS[draws.one(f"wrapper{place}", WRAPPERS, plain=0.8)](block))
        if draws.made["optimizer"] == "LoRARite":  # It steps nothing but adapters.
            self.blocks.append(Adapted(linear(width), width))
        self.head = nn.Linear(width, TOKENS)
        if front == "tied":
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(x)


def draw_model(draws, width, dtype, resumed):
    model = Net(draws, width, dtype, resumed)
    if dtype != torch.float32:
        model.to(dtype)
    layout = draws.one("layout", ("row_major", "channels_last", "reversed"), plain=0.2)
    for parameter in model.parameters():
        if type(parameter) is not nn.Parameter or not parameter.requires_grad:
            continue
        if layout == "reversed":
            dims = list(reversed(range(parameter.ndim)))
            parameter.data = parameter.data.permute(dims).contiguous().permute(dims)
        elif layout == "channels_last" and parameter.ndim > 3:
            form = torch.channels_last if parameter.ndim == 4 else torch.channels_last_3d
            parameter.data = parameter.data.to(memory_format=form)
    return model
