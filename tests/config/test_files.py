import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.files import from_dict, read_config, to_dict
from launcher.config.keys import key_types
from launcher.config.schema import Config, TrainConfig
from launcher.config.tree import put
from launcher.errors import Refusal


def config_with(key, value):
    tree = {}
    put(tree, key, value)
    return from_dict(tree)


def test_missing_keys_take_their_defaults():
    assert from_dict({"train": {"seed": 3}}) == Config(train=TrainConfig(seed=3))
    assert from_dict(to_dict(Config())) == Config()


@pytest.mark.parametrize("name", ["${x}", "1e5", "007", "089", "12:00:00", "no", "null", "2024-01-01", "é: 世界 #"])
def test_a_stored_config_reads_back_the_same(tmp_path, name):
    config = from_dict(
        {
            "run": {"name": name},
            "wandb": {"tags": [name]},
            "model": {"config": {"eps": 1e-5, "rope": {"factors": [1, 2.5]}, "pad": None}},
            "precision": {"loss_scale": {"initial": 2**120}},
        }
    )
    assert config.run.name == name
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(to_dict(config)))
    assert read_config(tmp_path / "config.yaml") == config


def test_numbers_and_choices_in_yaml_are_read_as_meant(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "optimizer: {lr: 1e-4, schedule: WSD}\n"
        "train: {tokens: 3e11, steps: 1_000, seed: 010, fast_path: no}\n"
        "model: {config: {rms_norm_eps: 1e-5, tie_word_embeddings: no}}\n"
        "run: {name: 12:00:00}\n"
    )
    config = read_config(tmp_path / "c.yaml")
    assert (config.optimizer.lr, config.optimizer.schedule, config.run.name) == (0.0001, "wsd", "12:00:00")
    assert config.train == TrainConfig(steps=1000, tokens=300_000_000_000, seed=10, fast_path=False)
    assert type(config.train.tokens) is int
    assert config.model.config == {"rms_norm_eps": 0.00001, "tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.steps", 1.5, "a whole number (at least 1)"),
        ("train.steps", True, "a whole number"),
        ("train.tokens", "1e-3", "a whole number"),
        ("train.micro_batch", 0, "at least 1"),
        ("checkpoint.keep", 0, "at least 1"),
        ("optimizer.lr", float("inf"), "a number"),
        ("optimizer.betas", [0.9, 1], "below 1"),
        ("optimizer.schedule", "cosin", "Did you mean cosine?"),
        ("parallel.zero", 4, "The nearest is 3"),
        ("parallel.zero", True, "`1`, `2`, `3` or `auto`"),
        ("run.name", 1.10, "Quote it"),
        ("run.name", "a\n#SBATCH --x", "line break"),
        ("wandb.tags", ["a\0"], "control character"),
        ("data.path", "", "not empty"),
    ],
)
def test_bad_values_are_refused(key, value, message):
    with pytest.raises(Refusal, match=f"{key}.*{re.escape(message)}"):
        config_with(key, value)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(key_types())), scalars | st.lists(scalars) | st.dictionaries(st.text(max_size=3), scalars))
def test_any_value_is_refused_or_survives_storing(key, value):
    try:
        config = config_with(key, value)
    except Refusal as error:
        assert key in str(error)
    else:
        assert from_dict(yaml.safe_load(yaml.safe_dump(to_dict(config)))) == config
