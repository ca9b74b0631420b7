"""Two experiments of Atrey, Clary and Jensen (2020): shifting Breakout's bricks, and faking a score.

python -m patching.saliency_claims bricks CHECKPOINT    a3c-breakout's weights, as .safetensors or .tar
python -m patching.saliency_claims score [EPISODES]     the bundled Pong agent
"""

import sys
from functools import partial
from pathlib import Path

import altair as alt
import numpy as np
import pandas as pd
import torch

import mechrl
from mechrl import counterfactuals, saliency
from mechrl.core.charts import CONTROL, FINDING, SECOND
from mechrl.core.layout import box_masks
from mechrl.counterfactuals import Change, breakout, pong
from mechrl.saliency.faithfulness.maps import by_episode, explain
from tests.support.a3c import A3c, make_env

SHIFTS, DEEP = [-4, -2, 2, 4], 4
STEPS, STEPS_PER_MAP = 1000, 20
# As in the paper's code: the actor's maps, and a blur of radius 2 every 5 pixels.
by_object = partial(saliency.object_masking, target=saliency.policy_change)
MAPS = {
    "Jacobian": "gradient",
    "blur": partial(saliency.blur, radius=2, stride=5),
    "object": by_object,
}


def mean_in(maps, box):
    inside = box_masks(box, maps.shape[1:])
    return (maps.abs() * inside).sum((1, 2)) / inside.sum((1, 2))


def tunnel(env):
    """The one column that is dug deepest, if at least DEEP of its six bricks are gone."""
    gone = (~breakout.bricks(env)).sum(0)
    return gone.argmax() if gone.max() >= DEEP and (gone == gone.max()).sum() == 1 else None


def tunnel_box(env):
    """With half of each neighbour, since the tunnel itself is mostly background."""
    column = tunnel(env)
    return None if column is None else (57, 4 + 8 * column, 93, 20 + 8 * column)


def by_brick(agent, obs, objects=None):
    """Each brick is an object of its own. The agent sees the screen from row 35, at half size."""
    corners = [(11 + 3 * row, 4 + 4 * column) for row in range(6) for column in range(18)]
    each = {f"{y} {x}": (y, x, y + 3, x + 4) for y, x in corners}
    return by_object(agent, obs, objects=each | {x: objects[x] for x in ("ball", "player")})


def shift_bricks(checkpoint):
    agent = mechrl.load(
        checkpoint,
        A3c(actions=4),
        example=torch.zeros(1, 1, 80, 80),
        outputs=("value", "logits", "state"),
        state=torch.zeros(256),
        act="sample",
        env="Breakout-v4",
        make_env=make_env,
    )
    bricks, rows = breakout.shift_bricks(SHIFTS), []
    changes = {
        "bricks": bricks,
        "bricks, ball and paddle": bricks + breakout.move_ball(dx=-16) + breakout.move_paddle(-16),
    }
    for condition, change in changes.items():
        branches = counterfactuals.branch(
            agent,
            change,
            episodes=24,
            per_episode=16,
            when=range(1500),
            where=lambda env: tunnel(env) is not None,
            steps=1,
            concepts={"tunnel": tunnel},
            objects={"tunnel": tunnel_box},
        )
        was, now = branches.untouched, branches.changed
        shifted = (now.first.concepts["tunnel"] - was.first.concepts["tunnel"] + 9) % 18 - 9
        for name, method in (MAPS | {"object": by_brick}).items():
            before, after = (explain(method, agent, x.first, x.boxes) for x in (was, now))
            usual = mean_in(before, was.boxes["tunnel"])
            places = {
                "tunnel, shifted": mean_in(after, now.boxes["tunnel"]),
                "that place, unshifted": mean_in(before, now.boxes["tunnel"]),
            }
            for shift in SHIFTS:
                kept = (shifted == shift) & ~usual.isnan()
                scale, episode = usual[kept].mean(), branches.episode[kept]
                gain = by_episode(torch.sub(*places.values())[kept] / scale, episode)
                print(f"{condition}, {name}, {shift:+}: {kept.sum()} states, place gains {gain}")
                for place, values in places.items():
                    ratio = by_episode(1 + (values - usual)[kept] / scale, episode)
                    keys = {"moved": condition, "map": name, "shift": shift, "box": place}
                    rows.append(keys | ratio._asdict())
        print(
            counterfactuals.judge(
                branches, concept="tunnel", behaviour="policy", method=MAPS["blur"]
            )
        )
    frame = pd.DataFrame(rows)
    print(frame.round(2).to_string(index=False))
    base = alt.Chart(frame).encode(
        alt.X("shift:O", title="Shift in columns", axis=alt.Axis(labelAngle=0)),
        alt.XOffset("box:N", sort=None),
        alt.Color("box:N", sort=None, scale=alt.Scale(range=[FINDING, CONTROL]), title=None),
    )
    points = base.mark_point(filled=True, opacity=1).encode(
        alt.Y("mean:Q", title="Saliency / the real tunnel's")
    )
    layers = points + base.mark_rule().encode(y="low:Q", y2="high:Q")
    layers += alt.Chart(frame).mark_rule(strokeDash=[3, 3]).encode(y=alt.datum(1))
    chart = layers.properties(width=170, height=140).facet(row="moved:N", column="map:N")
    chart.save(Path(__file__).with_name("saliency_claims_bricks.png"), scale_factor=2)


def countdown(game):
    game.ale.setRAM(14, max(19 - game.ale.getEpisodeFrameNumber() // 220, 0))


def fake_the_score(episodes="20"):
    agent, now_and_then = mechrl.load("pong"), range(5, 21)
    variant = partial(counterfactuals.variant, agent)
    games = {
        "untouched": None,
        "zeroed": variant(change=pong.set_score(0), every=now_and_then),
        "random": variant(change=pong.set_score(range(20)), every=now_and_then),
        "held": variant(change=pong.set_score(10), every=1),
        "falling": variant(change=Change("countdown", countdown), every=1),
    }
    traces = {name: score_trace(agent, env, int(episodes)) for name, env in games.items()}
    usual, rows = traces["untouched"], []
    for name, trace in traces.items():
        gaps = {key: trace[key] - usual[key] for key in trace}
        final = by_episode(gaps["reward"][:, -1], torch.arange(int(episodes)))
        print(f"{name}: final reward {trace['reward'][:, -1].mean():.2f}, a change of {final}")
        for method in MAPS if name != "untouched" else ():
            r = np.corrcoef(gaps["reward"].mean(0), gaps[method].mean(0))[0, 1]
            print(
                f"  {method}: r {r:.2f}, saliency {trace[method].mean() / usual[method].mean():.2f}x"
            )
        for quantity, values in trace.items():
            for point, mean in enumerate(values.mean(0).tolist(), 1):
                step = point * STEPS_PER_MAP
                rows.append({"score": name, "quantity": quantity, "step": step, "mean": mean})
    colours = alt.Scale(domain=list(games), range=[CONTROL, FINDING, SECOND, "#009E73", "#CC79A7"])
    lines = alt.Chart(pd.DataFrame(rows)).mark_line().properties(width=170, height=140)
    lines = lines.encode(
        alt.X("step:Q"), alt.Y("mean:Q", title=None), alt.Color("score:N", scale=colours)
    )
    chart = lines.facet(column=alt.Column("quantity:N", sort=None, title=None))
    chart = chart.resolve_scale(y="independent")
    chart.save(Path(__file__).with_name("saliency_claims_score.png"), scale_factor=2)


def score_trace(agent, env, episodes):
    """The reward so far, and each map's mean on the player's score, by episode and time."""
    rollout = mechrl.record(agent, env, episodes * STEPS, max_steps=STEPS, sites=[])
    if len(rollout.episode.unique()) != episodes:
        raise SystemExit(f"A game ended within {STEPS} steps, so the episodes do not line up.")
    times = slice(STEPS_PER_MAP - 1, None, STEPS_PER_MAP)
    rows = rollout[times]
    boxes = {"score": saliency.object_boxes(rows)["player_score"]}
    found = {
        name: mean_in(explain(x, agent, rows, boxes), boxes["score"]) for name, x in MAPS.items()
    }
    earned = rollout.rewards.view(episodes, -1).cumsum(1)[:, times]
    return {"reward": earned} | {name: x.view(episodes, -1) for name, x in found.items()}


if __name__ == "__main__":
    experiments = {"bricks": shift_bricks, "score": fake_the_score}
    if sys.argv[1:] == ["bricks"] or not sys.argv[1:] or sys.argv[1] not in experiments:
        raise SystemExit(__doc__)
    experiments[sys.argv[1]](*sys.argv[2:3])
