"""Whether two Pong agents still play through a sparse autoencoder.

python -m sae.pong_fidelity pong hidden
python -m sae.pong_fidelity a3c-pong conv4      # or gru
"""

import sys
from pathlib import Path

import mechrl
from sae.common import dictionary, recording

name, site = sys.argv[1:]
rollout = recording(name)
sae = dictionary(rollout, site)
# A game of the A3C agent is twice as long, and its recurrent layer has twice the arms.
episodes, max_steps = (10, None) if name == "pong" else (6, 1200)
fidelity = mechrl.sae.evaluate(sae, rollout, episodes=episodes, max_steps=max_steps)
fidelity.save(Path(__file__).with_name(f"pong_fidelity_{site}.png"))
print(sae, fidelity, sep="\n")
pca = mechrl.sae.train(rollout, site, kind="pca", k=sae.k)
print(pca, mechrl.sae.score(pca, rollout), sep="\n")
