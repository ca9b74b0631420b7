"""Which words of a message a decision rests on, for a policy that reads through a language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.layout import part_named
from mechrl.core.lens import bridges
from mechrl.core.result import Result
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.saliency.faithfulness.maps import by_episode, episodes_of
from mechrl.saliency.question import Question
from mechrl.saliency.relevance.layerwise import (
    RuleOptions,
    chosen_lead,
    embedding_sites,
    propagate_blocks,
)

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

MOST_MESSAGES, LINE_LENGTH, LETTER_WIDTH, LINE_HEIGHT = 12, 80, 7.3, 22


@dataclass(frozen=True, eq=False, repr=False)
class TokenRelevance(Result):
    """Each token's share of the target. `target` is their sum, plus `absorbed`, plus `leaked`.

    `tokens` has each row's tokens as text, and `leaked` is as in `Relevance`. `check` is how far the
    target falls when one token's embedding is zeroed: first the most relevant token's, and then, as
    a control, a random token's.
    """

    values: Float[Tensor, "row token"]
    tokens: Sequence[Sequence[str]]
    target: Float[Tensor, " row"]
    leaked: Float[Tensor, " row"]
    check: Float[Tensor, "row 2"]
    episode: Int[Tensor, " row"] | None = None
    step: Int[Tensor, " row"] | None = None

    @property
    def absorbed(self) -> Float[Tensor, " row"]:
        """What went to biases, position embeddings and the rest of the observation."""
        return self.target - self.values.sum(1) - self.leaked

    def top(self, k: int = 3) -> list[list[str]]:
        """For each row, the tokens that speak most for the target, strongest first."""
        best = self.values.argsort(dim=1, descending=True)[:, :k].tolist()
        return [
            [tokens[at] for at in order if values[at] > 0]
            for tokens, values, order in zip(self.tokens, self.values, best, strict=True)
        ]

    def summary(self) -> str:
        episode = episodes_of(self, len(self.check))
        best, random = (by_episode(falls, episode) for falls in self.check.T)
        return (
            f"Blanking each message's most relevant token lowers the target by {best}, and blanking "
            f"a random token by {random}."
        )

    def to_frame(self) -> "pd.DataFrame":
        """One line per token. Those with no relevance at all, as padding has, are left out."""
        import pandas as pd

        rows, positions = self.values.nonzero().T
        when = {"episode": self.episode, "step": self.step}
        return pd.DataFrame(
            {
                "row": rows.numpy(),
                **{name: x[rows].numpy() for name, x in when.items() if x is not None},
                "position": positions.numpy(),
                "token": [self.tokens[row][at] for row, at in self.values.nonzero().tolist()],
                "relevance": self.values[rows, positions].numpy(),
            }
        )

    def plot(self) -> "alt.TopLevelMixin":
        """The first messages, with each token coloured on one scale."""
        import altair as alt

        from mechrl.core.charts import signed_scale

        frame = self.to_frame().query(f"row < {MOST_MESSAGES}")
        # Whitespace other than a space would break the line.
        frame["token"] = [repr(x)[1:-1] if not x.isprintable() else x for x in frame["token"]]
        line, end, last_row, places = 0.0, 0, 0, []
        for row, token in zip(frame["row"], frame["token"], strict=True):
            if row != last_row or end + len(token) > LINE_LENGTH:
                line, end, last_row = line + 1 + (row != last_row) / 3, 0, row
            start, end = end, end + max(len(token), 1)
            places.append((start * LETTER_WIDTH, end * LETTER_WIDTH, line * LINE_HEIGHT))
        frame[["x", "x2", "y"]] = places or None
        limit = float(frame["relevance"].abs().max()) if places else 1.0
        base = alt.Chart(frame.assign(y2=frame["y"] + LINE_HEIGHT - 2))
        colour = alt.Color("relevance:Q", title="Relevance", scale=signed_scale(limit))
        y = alt.Y("y:Q", scale=None)
        boxes = base.mark_rect().encode(alt.X("x:Q", scale=None), y, colour, x2="x2:Q", y2="y2:Q")
        ink = alt.when(f"abs(datum.relevance) > {0.6 * limit}").then(alt.value("white"))
        text = base.mark_text(align="right", dy=LINE_HEIGHT / 2, font="monospace", fontSize=12)
        words = text.encode(
            alt.X("x2:Q", scale=None), y, text="token:N", color=ink.otherwise(alt.value("black"))
        )
        width = max((place[1] for place in places), default=1)
        sized = (boxes + words).properties(width=width, height=(line + 1) * LINE_HEIGHT)
        return sized.configure_view(stroke=None)


def token_relevance(
    agent: Agent,
    obs: Any,
    *,
    target: Target = chosen_lead,
    state: Tree = None,
    part: str | None = None,
    site: str | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    **rules: Unpack[RuleOptions],
) -> TokenRelevance:
    """Share the target out among the tokens that the agent reads, by LRP down to their embeddings.

    Where there are several rows of tokens, `part` names the ids in a dictionary observation, and
    `site` their embeddings. `tokenizer` is anything with `decode(ids)`, by default the
    TransformerLens model's own, and the rules are `lrp`'s. A word that only confirms what the agent
    does anyway gets little relevance.
    """
    question = Question(agent, obs, state, target)
    site, name = _find_text(question, part, site)
    own = (bridge.tokenizer for bridge in bridges(agent.module).values())
    tokenizer = next((each for each in (tokenizer, *own) if each is not None), None)
    if tokenizer is None:
        raise ValueError(
            "This agent has no TransformerLens model with a tokenizer. Pass tokenizer=."
        )
    luck = torch.rand(question.leaves[name].shape, generator=torch.Generator().manual_seed(seed))
    blocks, propagated = [], propagate_blocks(question, [site], **rules)
    for rows, (at, block) in zip(question.blocks(), propagated, strict=True):
        values = (at[site] * block.multipliers[site]).sum(-1)
        # Padding has no relevance, and would make a feeble control.
        ranks = values, luck.to(values)[rows]
        picks = [rank.masked_fill(values == 0, -torch.inf).argmax(1) for rank in ranks]
        without = [_blanked(question, site, at[site], rows, tokens) for tokens in picks]
        check = block.value[:, None] - torch.stack(without, 1)
        blocks.append((values, block.value, block.leaked, check))
    ids = question.leaves[name].long()
    text = {id_: tokenizer.decode([id_]) for id_ in ids.unique().tolist()}
    found = (*tree.concatenate(blocks), question.episode, question.inputs.step)
    values, *rest = tree.map_leaves(Tensor.cpu, found)
    about = {"agent": agent.name, "target": question.target_name, "part": name, "site": site}
    tokens = [[text[id_] for id_ in row] for row in ids.tolist()]
    return TokenRelevance(values, tokens, *rest, settings=about | {"seed": seed, **rules})


@torch.no_grad()
def _blanked(
    question: Question, site: str, embedded: Tensor, rows: Tensor, tokens: Int[Tensor, " row"]
) -> Float[Tensor, " row"]:
    kept = torch.arange(embedded.shape[1], device=tokens.device) != tokens[:, None]
    return question.at({site: embedded * kept[..., None]}, rows)


def _find_text(question: Question, part: str | None, site: str | None) -> tuple[str, str]:
    """The embedding site, and the part of the observation that it looks up."""
    agent, leaves = question.agent, question.obs_parts
    names = [name for name, x in leaves.items() if x.ndim == 2 and not x.is_floating_point()]
    if part is not None:
        names = [part_named(part, leaves)]
    sites = embedding_sites(agent) if site is None else [agent.sites.info(site).name]
    pairs = [
        (x, name) for x in sites for name in names if agent.sites[x][:-1] == leaves[name].shape[1:]
    ]
    if len(pairs) > 1:
        pairs = [pair for pair in pairs if _looks_up(question, *pair)]
    if not pairs:
        raise NotApplicableError(
            "Found no row of token ids in the observation with an embedding for each. Pass part= "
            "for the ids, and site= for their embeddings, of shape (token, width)."
        )
    if len(pairs) > 1:
        listed = "; ".join(f"part={name!r}, site={x!r}" for x, name in pairs)
        raise ValueError(f"The agent embeds several rows of tokens. Pass one of: {listed}.")
    return pairs[0]


def _looks_up(question: Question, site: str, name: str) -> bool:
    """Whether the site's vectors are equal just where the ids are, unlike a position's."""
    rows = next(question.blocks())
    vectors = question.agent.run(question.inputs[rows], [site]).cache[site].flatten(0, 1)  # type: ignore[index]
    kinds = [
        x.unique(dim=0, return_inverse=True)[1]
        for x in (vectors, question.leaves[name][rows].flatten())
    ]
    return len(torch.stack(kinds, 1).unique(dim=0)) == kinds[0].max() + 1 == kinds[1].max() + 1
