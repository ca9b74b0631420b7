"""Two teams for the Multi Particle Environments, trained with MAPPO."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechrl import teams
from mechrl.core.wrap import wrap_module
from mechrl.zoo.particles.network import SPREADER_SEES, SPREADERS, SpeakerAndListener, SpreadTeam
from mechrl.zoo.weights import trained

# A spreader sees the others' positions, in order, from this entry on.
OTHERS_FROM = 10
HEARD = (8, 9, 10)


def load_spread(**options: Any) -> teams.Team:
    network = trained(SpreadTeam, "particles/spread")
    names = [f"agent_{index}" for index in range(SPREADERS)]

    def act(index: Tensor, obs: Tensor) -> Tensor:
        return network.actor(torch.cat([obs, index.to(obs).expand(obs.shape[0], -1)], dim=1))

    example = torch.zeros(1, SPREADER_SEES)
    actors = [
        wrap_module(network.actor, example, step=partial(act, index))
        for index in torch.eye(SPREADERS)
    ]
    shows: dict[str, dict[str, range]] = {name: {} for name in names}
    for observer in names:
        for place, name in enumerate(other for other in names if other != observer):
            shows[name][observer] = range(OTHERS_FROM + 2 * place, OTHERS_FROM + 2 * place + 2)
    usual: dict[str, Any] = {"env": "mpe/simple_spread-v4", "name": "spread", "shows": shows}
    return teams.wrap(actors, teams.Value(network.critic), **usual | options)


def load_speaker_listener(**options: Any) -> teams.Team:
    network = trained(SpeakerAndListener, "particles/speaker-listener")
    usual: dict[str, Any] = {"env": "mpe/simple_speaker_listener-v4", "name": "speaker-listener"}
    usual["shows"] = {"speaker_0": {"listener_0": HEARD}}
    actors = [network.speaker, network.listener]
    return teams.wrap(actors, teams.Value(network.critic), **usual | options)
