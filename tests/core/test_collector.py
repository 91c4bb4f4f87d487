import gc
import weakref

from jaxloupe.core.collector import without_full_collections


class Cycle:
    def __init__(self):
        self.itself = self


def test_short_lived_cycles_are_still_freed_and_the_thresholds_come_back():
    before = gc.get_threshold()
    with without_full_collections():
        first = weakref.ref(Cycle())
        for _ in range(100_000):
            Cycle()
        assert first() is None
    assert gc.get_threshold() == before
