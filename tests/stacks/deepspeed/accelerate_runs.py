"""The script of tests/integrations/accelerate_runs.py under DeepSpeed, for test_accelerate.py."""

from accelerate import Accelerator, DeepSpeedPlugin

from tests.integrations import accelerate_runs as script
from tests.stacks.deepspeed.stand_ins import SMALL_BUCKETS, use_cpu, use_cpu_in_accelerate

deepspeed = use_cpu()


def _weights_of(engine):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return script.weights_of(engine)


def train(root, stage, **options):
    use_cpu_in_accelerate()
    zero = {"stage": stage, "stage3_param_persistence_threshold": 10, **SMALL_BUCKETS}
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 2}
    plugin = DeepSpeedPlugin(config | {"zero_optimization": zero, "bf16": {"enabled": True}})
    job = script.build([], Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2))
    assert job.model.zero_optimization_stage() == stage
    return script.train(root, "deepspeed", job=job, weights_of=_weights_of, **options)
