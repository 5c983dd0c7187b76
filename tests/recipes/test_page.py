"""The page shows the files that the other tests run."""

import re

from tests.recipes.jobs import PROJECT, RECIPES


def test_the_pages_blocks_are_the_files():
    page = (PROJECT / "docs/guides/schedulers.md").read_text()
    blocks = re.findall(r"```(?:sh|yaml)\n(.*?)```", page, re.DOTALL)
    assert sorted(blocks) == sorted(path.read_text() for path in RECIPES.iterdir())
