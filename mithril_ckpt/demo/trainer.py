"""The training script of `mithril demo`: `ROOT LOCAL_DIR STEPS PAUSE_AT`. It prints events as JSON."""

import hashlib
import json
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import mithril_ckpt as mc

_VOCABULARY, _WIDTH, _CONTEXT, _BATCH = 256, 192, 48, 8


class ByteTransformer(nn.Module):
    """A causal language model over bytes, with dropout and a tied output layer."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(_CONTEXT, _WIDTH)
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.1, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, nn.LayerNorm(_WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        logits: torch.Tensor = self.head(self.layers(self.tokens(tokens) + self.positions.weight, mask))
        return logits


def _say(**event: object) -> None:
    print(json.dumps(event), flush=True)


def train(root: str, local_dir: str, total: int, pause_at: int) -> None:
    """With an empty `root` it never touches the engine: that run is the reference."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = torch.tensor(list(Path(__file__).read_bytes()))
    model = ByteTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)

    def train_one_step() -> float:
        starts = torch.randint(len(text) - _CONTEXT - 1, (_BATCH, 1))
        batch = text[starts + torch.arange(_CONTEXT + 1)]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    if not root:
        losses = [train_one_step() for _ in range(total)]
        _say(event="losses", first=losses[0], last=losses[-1])
    else:
        state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": mc.RNG()}
        with mc.Checkpointer(root, local_dir=local_dir, local_every=5, remote_every=10) as ckpt:
            restored = ckpt.restore(state)
            if restored:
                _say(
                    event="restored",
                    step=restored.step,
                    seconds=restored.seconds,
                    tiers=restored.bytes_by_tier,
                )
            for step in range(restored.step + 1 if restored else 1, total + 1):
                started_s = time.perf_counter()
                train_one_step()
                trained_s = time.perf_counter()
                handle = ckpt.save(step, state)
                _say(
                    event="saved",
                    step=step,
                    step_s=trained_s - started_s,
                    save_s=time.perf_counter() - trained_s,
                )
                if step % 10 == 0 and pause_at:
                    handle.wait("remote")
                if step == pause_at:
                    handle.wait("memory")
                    _say(event="paused")
                    signal.pause()

    digest = hashlib.sha256()
    moments = (tensor for state in optimizer.state.values() for _, tensor in sorted(state.items()))
    for tensor in (*model.state_dict().values(), *moments):
        digest.update(tensor.numpy().tobytes())
    _say(event="finished", digest=digest.hexdigest(), parameters=sum(p.numel() for p in model.parameters()))


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
