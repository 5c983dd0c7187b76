"""Accelerate on a real device, with its own scaler for fp16. It has not been run yet."""

from tests.gpu.card import needs

pytestmark = needs("accelerate")


def test_a_resume_in_the_middle_of_an_accumulation_is_exact(tmp_path):
    import accelerate

    from tests.integrations import accelerate_runs as runs

    def train(root, **options):
        runs.forget_accelerators()
        accelerator = accelerate.Accelerator(mixed_precision="fp16", gradient_accumulation_steps=3)
        assert accelerator.scaler and accelerator.device.type == "cuda"
        return runs.train(root, "accumulate", job=runs.build([], accelerator), keep=None, **options)

    try:
        alone = train(None)
        train(tmp_path, overlap=True)
        runs.assert_goes_on(train(tmp_path, resume_from=17), alone, 17)
    finally:
        runs.forget_accelerators()
