"""torchtitan's Trainer on one GPU, with the copy overlapped. tests/stacks has the checks for a CPU."""

from tests.gpu.card import needs

pytestmark = needs("torchtitan")


def _train(me, folder, settings):
    from tests.stacks.torchtitan import job, stand_ins

    stand_ins.write_assets(folder)
    return job.run(folder, folder / "out", "one", mithril=settings, edit=job.be_deterministic)


def test_an_overlapped_save_resumes_bit_for_bit(launch, tmp_path):
    settings = {"interval": 3, "async_mode": "async_with_pinned_mem"}
    alone, saving, resumed = (
        launch.process().call(_train, tmp_path, one) for one in (None, settings, settings | {"load_step": 3})
    )
    assert resumed["steps"] == [4, 5, 6]
    assert alone["last"] == saving["last"] == resumed["last"]
