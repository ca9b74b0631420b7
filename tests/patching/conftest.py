import pytest

from mechrl.engine import variants


@pytest.fixture
def hooked_variants(monkeypatch):
    """Counts the variants that took a full pass, so that a test knows which path it has tested."""
    counts, on_hooks = [], variants.Block._on_hooks

    def counted(block, *changes):
        counts.extend(len(each.rows) for each in changes)
        return on_hooks(block, *changes)

    monkeypatch.setattr(variants.Block, "_on_hooks", counted)
    return counts
