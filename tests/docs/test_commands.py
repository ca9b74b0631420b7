"""Every command in the manual runs, on less data than it takes by default."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
import typer

import mechrl
from mechrl import cli
from tests.docs.pages import PAGES, blocks
from tests.docs.readers import copy_run

LESS = {"--steps": 240, "--episodes": 2, "--max-steps": 24, "--samples": 2048, "--features": 64}
WRITES = ("-o", "--gif", "--save", "--explainer")


def commands_by_page():
    """A command that several pages show runs with the first."""
    found, seen = {}, set()
    for page in PAGES:
        for line in "\n".join(blocks(page, "")).replace(" && ", "\n").splitlines():
            words = tuple(shlex.split(line, comments=True)) if line.startswith("mechrl ") else ()
            if words and words not in seen:
                seen.add(words)
                found.setdefault(page, []).append(words)
    return found


COMMANDS = commands_by_page()


def shortened(words):
    options = {
        x for each in typer.main.get_command(cli.app).commands[words[1]].params for x in each.opts
    }
    less = LESS | ({"--steps": 30} if words[1] == "saliency" else {})
    if "--load" in words:
        del less["--features"]
    if words[1] == "shapley":
        less["--samples"] = 4
    return [*words, *(f"{name}={less[name]}" for name in less.keys() & options - set(words))]


@pytest.mark.parametrize("page", COMMANDS)
def test_a_pages_commands_run_in_order(page, agents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MECHRL_DEBUG", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    copy_run(agents, "sb3-ppo-Acrobot-v1", "run/model.zip")
    Path("my_agent.py").write_text(blocks("cli.md", "python")[0])
    mechrl.Direction.along("tiles", torch.eye(16)[1]).save("cheese.safetensors")
    for words in COMMANDS[page]:
        monkeypatch.setattr(sys, "argv", shortened(words))
        with pytest.raises(SystemExit) as exit:
            cli.main()
        assert exit.value.code == 0, words
        assert all(Path(words[at + 1]).exists() for at, word in enumerate(words) if word in WRITES)
