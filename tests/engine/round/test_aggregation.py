import weakref

import pytest
import torch

from fl_lightning import callbacks as c
from helpers import Spy, classifier, digits, fit


@pytest.mark.parametrize("granularity", ["coordinate", "layer", "model"])
def test_a_shuffler_holds_single_precision_and_deals_in_blocks_without_changing_the_mean(granularity, monkeypatch):
    monkeypatch.setattr("fl_lightning.callbacks.defenses.shuffle.PIECES_AT_ONCE", 1000)
    seen = []

    class Watching(c.Shuffle):
        def on_mix(self, messages, server):
            seen.append(torch.stack([message.vector() for message in messages]))
            super().on_mix(messages, server)
            seen.append(torch.stack([message.vector() for message in messages]))

    def mean(*callbacks):
        data = digits(partition="dirichlet", train_samples=100)
        fit(*callbacks, spy := Spy(), module=classifier(norm="batch"), data=data, rounds=1)
        return spy.rounds[0].summed.values

    assert (mean(Watching(granularity=granularity)) - mean()).abs().max() < 1e-15
    sent, dealt = seen
    assert sent.dtype == torch.float32
    assert torch.equal(sent.sort(0).values, dealt.sort(0).values)
    assert not torch.equal(sent, dealt)
    if granularity == "model":
        assert all(any(torch.equal(row, own) for own in sent) for row in dealt)


@pytest.mark.parametrize("protocol", ["flip", "flop"])
def test_what_a_shuffler_replaces_is_freed_so_that_the_cohort_is_held_once(protocol):
    alive = []

    class Watching(c.Shuffle):
        def on_mix(self, messages, server):
            arrived = [weakref.ref(message.values) for message in messages]
            super().on_mix(messages, server)
            alive.extend(values() is not None for values in arrived)

    fit(Watching(), module=classifier(norm="batch"), protocol=protocol, rounds=1)
    # The loop over the clients still names the last message.
    assert alive[:-1] == [False] * 4
