"""Finds, in the config's data, the examples of each client of a recording."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.samples import Samples
from fl_lightning.errors import UserError, unknown

Fit = Callable[[str, Samples], float]
"""How well some examples explain a recorded client's update."""

MOST_COMPARISONS = 100


def shares_of(
    clients: Sequence[str], data: FederatedData, given: Mapping[str, str], fit: Fit, *, trusted: bool
) -> list[int] | None:
    """For each recorded client, its number in the data. None: the data does not say whose examples are whose.

    Args:
        clients: The recorded names.
        data: The config's data.
        given: `examine.sites`.
        fit: Decides where names do not.
        trusted: Whether the user said how the data is shared out, so that client 0 can be taken for its first share.
    """
    names = list(data.site_names) or [str(number) for number in range(len(data.clients))]
    for client, site in given.items():
        if client not in clients:
            raise UserError(f"examine.sites: {unknown('recorded client', client, clients)}")
        if site not in names and not (site.isdecimal() and int(site) < len(names)):
            raise UserError(f"examine.sites: {unknown('site', site, names)}")
    named = [given.get(client, client) for client in clients]
    numbers = [names.index(name) if name in names else int(name) if name.isdecimal() else len(names) for name in named]
    valid = max(numbers) < len(names)
    if len(names) == len(clients) == 1:
        return [0]
    if valid and (given or (data.site_names and set(named) <= set(names))):
        return numbers
    if (explained := _by_updates(clients, data, fit)) is not None:
        return explained
    if valid and trusted and not data.site_names:
        return numbers
    if data.site_names or pooled(data) is None:
        raise UserError(
            f"cannot tell which of the data's sites ({', '.join(names)}) each recorded client ({', '.join(clients)})"
            f" is; say so, as in examine.sites.{clients[0]}={names[0]}"
        )
    return None


def _by_updates(clients: Sequence[str], data: FederatedData, fit: Fit) -> list[int] | None:
    """Each client's share, if one explains its update better than any other, and than all the examples together."""
    if len(clients) * len(data.clients) > MOST_COMPARISONS:
        return None
    everything, numbers = pooled(data), []
    for client in clients:
        cosines = [fit(client, samples) for samples in data.clients]
        best = max(cosines)
        if not best > max(0.5, fit(client, everything) if everything is not None else 0):
            return None
        numbers.append(cosines.index(best))
    return numbers if len(set(numbers)) == len(numbers) else None


def pooled(data: FederatedData) -> Samples | None:
    """All the clients' examples, where they are rows of one data set."""
    sources = {id(getattr(samples, "arrays", getattr(samples, "dataset", samples))) for samples in data.clients}
    if len(sources) > 1:
        return None
    indices = torch.cat([samples.indices for samples in data.clients]).sort().values
    return replace(data.clients[0], indices=indices)  # type: ignore[type-var]


def rearranged(data: FederatedData, numbers: Sequence[int] | None, clients: int) -> FederatedData:
    """The data with one client for each recorded one. With no `numbers`, each of them gets all the examples."""
    if numbers is None:
        everything = pooled(data)
        assert everything is not None
        return replace(data, clients=[everything] * clients, client_tests={}, whole_client_tests={}, site_names=())

    def moved(tests: Mapping[int, Samples]) -> dict[int, Samples]:
        return {client: tests[number] for client, number in enumerate(numbers) if number in tests}

    return replace(
        data,
        clients=[data.clients[number] for number in numbers],
        client_tests=moved(data.client_tests),
        whole_client_tests=moved(data.whole_client_tests),
        site_names=[data.site_names[number] for number in numbers] if data.site_names else (),
    )
