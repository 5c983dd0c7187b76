"""A real Energon loader over random tokens, shuffled. Its position is not the count of samples."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import webdataset
from megatron import energon
from megatron.bridge.data.energon.base_energon_datamodule import EnergonDataloader
from megatron.bridge.training.config import DatasetProvider

from tests.stacks.megatron_bridge.job import LENGTH


def write(folder):
    Path(folder).mkdir()
    draws = np.random.default_rng(0)
    with webdataset.TarWriter(f"{folder}/0.tar") as tar:
        for key in range(64):
            tar.write({"__key__": str(key), "txt": " ".join(map(str, draws.integers(100, size=LENGTH + 1)))})
    energon.BaseWebdatasetFactory.prepare_dataset(
        Path(folder), ["0.tar"], split_parts_ratio=[("train", 1.0)], workers=1
    )
    Path(folder, ".nv-meta/dataset.yaml").write_text(
        "sample_type: {__module__: megatron.energon, __class__: TextSample}\nfield_map: {text: txt}\n"
    )
    return {}


class Tokens(energon.TaskEncoder):
    def batch(self, samples):
        tokens = torch.tensor([[int(word) for word in sample.text.split()] for sample in samples])
        return {
            "tokens": tokens[:, :-1].contiguous(),
            "labels": tokens[:, 1:].contiguous(),
            "loss_mask": torch.ones(len(samples), LENGTH),
            "position_ids": torch.arange(LENGTH).repeat(len(samples), 1),
        }


@dataclass(kw_only=True)
class EnergonData(DatasetProvider):
    folder: str
    seq_length: int = LENGTH
    dataloader_type: str = "external"
    dataloader_load: str | None = None
    skip_getting_attention_mask_from_dataset: bool = True

    def build_datasets(self, context):
        group = context.pg_collection.dp
        dataset = energon.get_train_dataset(
            self.folder,
            batch_size=1,
            shuffle_buffer_size=8,
            max_samples_per_sequence=4,
            task_encoder=Tokens(),
            worker_config=energon.WorkerConfig(rank=group.rank(), world_size=group.size(), num_workers=1),
        )
        loader = energon.get_savable_loader(dataset)
        loader.generator = torch.Generator()  # Or it draws from the CPU's, which here stands in for CUDA's.
        return EnergonDataloader(loader), None, None
