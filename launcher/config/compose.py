"""From groups, a recipe and the command line, in that order of precedence, to a checked Config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.files import from_dict, to_dict
from launcher.config.groups import compose_groups, read_option
from launcher.config.hardware import HardwareConfig
from launcher.config.keys import type_of
from launcher.config.library import RECIPE, find_option, list_options
from launcher.config.overrides import Override, expand_sweep, parse_override
from launcher.config.paths import with_absolute_paths
from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.config.tree import Tree, leaves, put, remove
from launcher.errors import Refusal

__all__ = ["compose", "expand_sweep", "hardware_profiles", "list_recipes"]

_DEFAULTS = {
    "model": "tiny",
    "precision": "auto",
    "parallel": "auto",
    "hardware": "auto",
    "cluster": "local",
    "data": "builtin",
    "optimizer": "adamw",
}
# These make sense only whole: half of one model's sizes do not fit another.
_REPLACED_WHOLE = ("model", "precision", "hardware")


def compose(overrides: Sequence[str], config_dirs: Sequence[Path] = (), base: Config | None = None) -> Config:
    """The job as asked for, with every `auto` intact. A `base`, such as a stored config, replaces the defaults."""
    parsed = [parse_override(text) for text in overrides]
    chosen = {item.key: find_option(item.key, item.value, config_dirs) for item in parsed if item.chooses_file}
    settings = [item for item in parsed if not item.chooses_file]
    if "model" in chosen and any(item.key == "model.source" and item.value for item in settings):
        raise Refusal(f"model={chosen['model']} and model.source each name a whole model. Remove one of them.")

    groups = compose_groups({} if base else _DEFAULTS, chosen, config_dirs)
    recipe = groups.pop(RECIPE, {})
    recipe_settings = [Override(key, value) for key, value in leaves(recipe)]

    tree = to_dict(base) if base else {}
    stored = dict(leaves(tree))
    _lay_groups(tree, {group: values for group, values in groups.items() if group not in chosen})
    from_recipe = _lay_settings(tree, recipe_settings)
    _lay_groups(tree, {group: values for group, values in groups.items() if group in chosen})
    _lay_settings(tree, [item for item in recipe_settings if item.key == "cluster.nodes"])
    from_command_line = _lay_settings(tree, settings)
    if RECIPE in chosen:
        tree[RECIPE] = chosen[RECIPE]

    config = with_absolute_paths(from_dict(_interpolate(tree, stored)), base or Config())
    by_groups = {key for group in chosen for key, _ in leaves({group: groups.get(group)})}
    check_rules(config, [from_recipe, by_groups - _as_default(config), from_command_line])
    return config


def hardware_profiles(config_dirs: Sequence[Path] = ()) -> list[HardwareConfig]:
    """Every profile but `auto`, the user's first."""
    options = list_options("hardware", config_dirs)
    own = {name for name, path in options.items() if any(path.is_relative_to(d.absolute()) for d in config_dirs)}
    names = sorted(options.keys() - {"auto"}, key=lambda name: (name not in own, name))
    return [_read_profile(name, config_dirs) for name in names]


def list_recipes(config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    return dict(sorted(list_options(RECIPE, config_dirs).items()))


def _read_profile(name: str, config_dirs: Sequence[Path]) -> HardwareConfig:
    values = read_option("hardware", name, config_dirs)
    if values["defaults"] != ["_self_"]:  # Hydra takes a tenth of a second, so only where the file builds on another
        values = compose_groups({}, {"hardware": name}, config_dirs)
    return from_dict(_interpolate({"hardware": values["hardware"]}, {})).hardware


def _lay_groups(tree: Tree, groups: Tree) -> None:
    for group, values in groups.items():
        if group in _REPLACED_WHOLE:
            remove(tree, group)
        _lay_settings(tree, [Override(key, value) for key, value in leaves({group: values})])


def _lay_settings(tree: Tree, settings: Sequence[Override]) -> set[str]:
    """Lay one level of precedence over `tree`, and return the keys that it set."""
    given = {key: value for item in settings if not item.deletes for key, value in leaves({item.key: item.value})}
    if given.get("model.source") is not None:
        remove(tree, "model")
    for item in settings:
        if item.deletes:
            if not remove(tree, item.key) and type_of(item.key) is Any:
                raise Refusal(f"~{item.key}: there is no such entry to remove. Check its name.")
            continue
        for key, value in leaves({item.key: item.value}):
            put(tree, key, value)
            if key in ("train.steps", "train.tokens") and value is not None:
                put(tree, "train.tokens" if key == "train.steps" else "train.steps", None)
    if given.get("train.steps") is not None and given.get("train.tokens") is not None:
        raise Refusal("train.steps and train.tokens are both set, and each is the whole budget. Remove one of them.")
    return set(given)


def _as_default(config: Config) -> set[str]:
    defaults = dict(leaves(to_dict(Config())))
    return {key for key, value in leaves(to_dict(config)) if defaults.get(key, ...) == value}


def _interpolate(tree: Tree, stored: dict[str, Any]) -> Tree:
    """Resolve `${...}`, which may name any setting. In a `stored` value it is text."""
    pending = [key for key, value in leaves(tree) if "${" in str(value) and value != stored.get(key)]
    if not pending:
        return tree
    whole = to_dict(Config())
    for key, value in leaves(tree):
        put(whole, key, value if key in pending or "${" not in str(value) else "???")
    try:
        node = OmegaConf.create(whole)
        for key in pending:
            value = OmegaConf.select(node, key)
            put(tree, key, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise Refusal(
            f"{error.full_key or pending[0]}: {cause}. Mend the `${{...}}`, or write `\\${{` for the text."
        ) from None
    return tree
