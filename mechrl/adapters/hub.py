"""Fetching a checkpoint from the Hugging Face Hub, and nothing else from its repository."""

import re
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

# In order of preference.
_SUFFIXES = {"zip": (".zip",), "weights": (".safetensors", ".cleanrl_model", ".pt", ".pth", ".bin")}
_COMPANIONS = ("config.yml", "args.yml", "env_kwargs.yml", "vecnormalize.pkl", "vec_normalize.pkl")
# The RL Zoo uploads its training logs as a zip too.
_NOT_CHECKPOINTS = ("train_eval_metrics.zip",)


def download(address: str, kind: str) -> Path:
    """The local copy of "hf://owner/repo[@revision][/file]", kept in the Hub's usual cache.

    `kind` is "zip" or "weights". A zip comes with the files that describe its environment.
    """
    parsed = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", address)
    if parsed is None:
        raise ValueError(
            f"A Hub address is hf://owner/repo[@revision][/file], but got {address!r}."
        )
    repo, revision, named = parsed.groups()
    revision, files = _list_files(repo, revision)
    checkpoint = _choose(files, named, kind, repo)
    folder = PurePosixPath(checkpoint).parent
    companions = [
        file
        for file in map(PurePosixPath, files if kind == "zip" else ())
        if folder in file.parents[:2] and (file.name in _COMPANIONS or _pairs(file, checkpoint))
    ]
    paths = [
        huggingface_hub.hf_hub_download(repo, str(file), revision=revision)
        for file in (checkpoint, *companions)
    ]
    return Path(paths[0])


def _pairs(file: PurePosixPath, checkpoint: str) -> bool:
    """Whether `file` holds the statistics that CheckpointCallback saved with `checkpoint`."""
    stem = file.stem.replace("_vecnormalize_", "_")
    return file.suffix == ".pkl" and file.stem != stem == PurePosixPath(checkpoint).stem


def _list_files(repo: str, revision: str | None) -> tuple[str | None, list[str]]:
    """The commit, so that every file comes from the same one, and the files in it."""
    try:
        info = huggingface_hub.model_info(repo, revision=revision)
    except (RepositoryNotFoundError, RevisionNotFoundError, HFValidationError) as error:
        raise FileNotFoundError(
            f"The Hub has no model {repo}{f' at {revision}' if revision else ''} that you can read. "
            "Check the name, and run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # The type of a network failure depends on the HTTP client.
        raise ConnectionError(
            f"Could not reach {repo} on the Hugging Face Hub: {error}. Offline, load the downloaded "
            "file by its path."
        ) from error
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _choose(files: list[str], named: str | None, kind: str, repo: str) -> str:
    if named in files:
        return named
    groups = [
        [file for file in files if file.endswith(suffix) and file not in _NOT_CHECKPOINTS]
        for suffix in _SUFFIXES[kind]
    ]
    candidates = next(filter(None, groups), [])
    if len(candidates) == 1 and not named:
        return candidates[0]
    problem = f"no file {named!r}" if named else f"{len(candidates)} {kind} files"
    raise FileNotFoundError(
        f"{repo} has {problem}. Name one as hf://{repo}/FILE, from: "
        f"{', '.join((candidates or files)[:20])}."
    )
