"""The ducks agent: a small GRU policy, and the two things that it can learn to say."""

from jaxtyping import Float
from torch import Tensor, nn, zeros

from mechrl.selftalk import SelfTalk, Vocabulary
from mechrl.zoo.ducks.environment import FEATURES, ROOMS, TAGS

WIDTH = 64
ONE_HOT = Vocabulary(room=ROOMS)
SENTENCES = Vocabulary("the {tag} duck is in the {room} room", tag=TAGS, room=ROOMS)


class DucksNet(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.embed, self.seen = nn.Linear(inputs, WIDTH), nn.ReLU()
        self.gru = nn.GRUCell(WIDTH, WIDTH)
        self.mix, self.hidden = nn.Linear(WIDTH, WIDTH), nn.ReLU()
        self.head = nn.Linear(WIDTH, len(ROOMS) + 1)
        # A tag must be held for whole trials, and bound to a room. With a forgetful GRU and a nearly
        # linear first layer, as by default, training stalls at a search that remembers nothing.
        nn.init.constant_(self.gru.bias_hh[WIDTH : 2 * WIDTH], 2.0)
        nn.init.normal_(self.embed.weight, std=0.6)
        nn.init.constant_(self.embed.bias, -0.5)

    def forward(
        self, obs: Float[Tensor, "batch feature"], memory: Float[Tensor, "batch width"]
    ) -> tuple[
        Float[Tensor, "batch action"], Float[Tensor, " batch"], Float[Tensor, "batch width"]
    ]:
        memory = self.gru(self.seen(self.embed(obs)), memory)
        readout = self.head(self.hidden(self.mix(memory)))
        return readout[:, :-1], readout[:, -1], memory


def build(vocabulary: Vocabulary = ONE_HOT, hears: bool = True) -> SelfTalk:
    """The message is appended to the observation, as in the paper's formula."""
    policy = DucksNet(len(FEATURES) + vocabulary.size * hears)
    return SelfTalk(policy, vocabulary, state=zeros(WIDTH), hear="obs" if hears else None)
