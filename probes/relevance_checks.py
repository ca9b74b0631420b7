"""What LRP, the temporal methods and SpRAy find in trained agents."""

import sys
from functools import partial
from pathlib import Path

import altair as alt
from sklearn.metrics import homogeneity_score

import mechrl
from mechrl import saliency
from mechrl.core.errors import NotApplicableError
from mechrl.zoo import maze
from tests.support.a3c import load_a3c
from tests.support.dt import load_dt
from tests.support.dueling_dqn import load_dueling_dqn
from tests.support.lstm_cartpole import load_lstm_cartpole

HERE = Path(__file__).parent
SHARED = Path(sys.argv[1])
TEMPORAL = {
    "drop_frames": saliency.drop_frames,
    "state_gradients": saliency.state_gradients,
    "state_gradients, steps=None": partial(saliency.state_gradients, steps=None),
    "attention_rollout": saliency.attention_rollout,
    "gate_analysis": saliency.gate_analysis,
}


def record(agent, steps, env=None, seed=0):
    return mechrl.record(agent, env, steps, sites=[], seed=seed, progress=False)


def accounts():
    agents = [mechrl.load(name) for name in ("pong", "maze", "memory-gru", "memory-transformer")]
    agents += [load(SHARED) for load in (load_a3c, load_dueling_dqn, load_lstm_cartpole, load_dt)]
    for agent in agents:
        rows = record(agent, 400)[::5]
        for rule in ("epsilon", "z+"):
            found = saliency.lrp(agent, rows, rule=rule)
            absorbed, leaked = (
                x.abs().sum() / found.target.abs().sum() for x in (found.absorbed, found.leaked)
            )
            print(f"{agent.name}, {rule}: absorbed {absorbed:.0%}, leaked {leaked:.0%}")


def horizons():
    charts = []
    for agent in (mechrl.load("memory-gru"), mechrl.load("memory-transformer"), load_dt(SHARED)):
        rollout = record(agent, 600)
        for name, method in TEMPORAL.items():
            try:
                found = method(agent, rollout[rollout.step == 4])
            except NotApplicableError:
                continue
            cue, other = found.to_frame().iloc[4], found.curve[1:4].max()
            print(
                f"{agent.name}, {name}: cue {cue.share:.0%} ({cue.low:.0%} to {cue.high:.0%}), "
                f"untrained {cue.untrained:.0%}, best other earlier step {other:.0%}"
            )
            if name == "drop_frames":
                charts.append(found.plot().properties(title=agent.name, width=220, height=160))
    alt.hconcat(*charts).save(HERE / "relevance_checks_horizons.png", scale_factor=1.5)


def strategies():
    agent = mechrl.load("maze")
    blind = agent.edited(mechrl.Edit("obs", partial(maze.without, name="trail")))
    for seed in range(3):
        rollout = record(agent, 1000, maze.env(trail="sometimes"), seed)
        for name, player, rule in [
            ("composite", agent, "composite"),
            ("epsilon", agent, "epsilon"),
            ("blind to the trail", blind, "composite"),
        ]:
            found = saliency.spray(saliency.lrp(player, rollout, rule=rule))
            purity = homogeneity_score(rollout.concepts["has_trail"], found.values)
            print(f"seed {seed}, {name}: homogeneity {purity:.2f}. {found.summary()}")
            if (seed, name) == (0, "composite"):
                found.save(HERE / "relevance_checks_strategies.png")
    misled = record(agent, 4000, maze.env(trail="misleading")).obs.unique(dim=0)
    swayed = agent(misled).action != blind(misled).action
    found = saliency.spray(saliency.lrp(agent, misled, rule="composite"))
    shares = [f"{swayed[found.values == each].float().mean():.0%}" for each in range(len(found))]
    print(f"Misleading trails sway {swayed.float().mean():.0%} of actions; by strategy: {shares}")


accounts()
horizons()
strategies()
