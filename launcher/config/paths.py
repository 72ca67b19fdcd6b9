"""Makes a config's paths absolute, so that it means the same from any folder."""

import glob
import os
from dataclasses import replace
from pathlib import Path

from launcher.config.schema import Config


def with_absolute_paths(config: Config, base: Config) -> Config:
    """A name that `base` already has stays: a hub model must not turn into a folder that happens to be here."""
    model, data = config.model, config.data
    if model.source and model.source != base.model.source:
        model = replace(model, source=_absolute_if_local(model.source))
    if data.tokenizer not in ("auto", "bytes", base.data.tokenizer):
        data = replace(data, tokenizer=_absolute_if_local(data.tokenizer))
    data = replace(
        data,
        path=data.path and _absolute_glob(data.path),
        blend={name: replace(part, path=_absolute_glob(part.path)) for name, part in data.blend.items()},
        validation_sets={name: _absolute_glob(path) for name, path in data.validation_sets.items()},
        cache_dir=data.cache_dir and _absolute(data.cache_dir),
    )
    init = replace(config.init, checkpoint=config.init.checkpoint and _absolute_checkpoint(config.init.checkpoint))
    run = replace(config.run, dir=config.run.dir and _absolute(config.run.dir))
    cluster = config.cluster
    if cluster.container and cluster.container != base.cluster.container:
        cluster = replace(cluster, container=_absolute_if_local(cluster.container))
    if cluster.python and "/" in cluster.python and not cluster.container:
        cluster = replace(cluster, python=_absolute(cluster.python))
    return replace(config, model=model, data=data, init=init, run=run, cluster=cluster)


def _absolute(path: str) -> str:
    parts = Path(os.path.expanduser(path)).absolute().parts  # noqa: PTH111 (Path.expanduser fails on `~draft`)
    # Links are followed only as far as `..` needs: a cluster's nodes may share a link's name and not its target.
    cut = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return str(Path(os.path.realpath(Path(*parts[:cut])), *parts[cut:]))


def _absolute_if_local(name: str) -> str:
    return _absolute(name) if name.startswith((".", "~", "/")) or os.path.exists(name) else name  # noqa: PTH110


def _absolute_glob(pattern: str) -> str:
    absolute = _absolute(pattern)
    if pattern.startswith("/") or glob.escape(pattern) == pattern or os.path.exists(absolute):  # noqa: PTH110
        return absolute
    # The working folder's own name is no pattern.
    shared = os.path.commonpath([absolute, Path.cwd()])
    return glob.escape(shared) + absolute.removeprefix(shared)


def _absolute_checkpoint(name: str) -> str:
    run, at, step = name.rpartition("@")
    return f"{_absolute(run)}@{step}" if at and step.isdigit() else _absolute(name)
