import pytest

from launcher.config.overrides import expand_sweep, parse_override
from launcher.errors import Refusal


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("precision.extra_fp32_layers=[*.mlp]", ["*.mlp"]),
        ("precision.extra_fp32_layers=[model.layers.*.mlp, norm]", ["model.layers.*.mlp", "norm"]),
        ("precision.extra_fp32_layers=['*.mlp',\"norm\"]", ["*.mlp", "norm"]),
        ("precision.extra_fp32_layers=[layers.[0,1].mlp,h.?]", ["layers.[0,1].mlp", "h.?"]),
        ("precision.fp32_layers=norm,head", ["norm", "head"]),
        ("precision.fp32_layers=[]", []),
        ("precision.fp32_layers=auto", "auto"),
        ("run.name=1e5", "1e5"),
        ("run.name='a b'", "a b"),
        ("run.name=it's (é)=ok", "it's (é)=ok"),
        ("run.name=null", None),
        ("run.name='null'", "null"),
        ("model.config={a:1,b:[x,true]}", {"a": 1, "b": ["x", True]}),
    ],
)
def test_values_are_read_as_typed(text, value):
    assert parse_override(text).value == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.steps", "KEY=VALUE"),
        ("optimizer.lr=1e-3,1e-4", "train -m"),
        ("train.steps=(", "cannot read"),
        ("wandb.tags=[a,b", "not closed"),
        pytest.param("run.name=" + "x" * 9000, "limit", id="long"),
        pytest.param("model.config.x=" + "[" * 2000, "limit", id="deep"),
    ],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(Refusal, match=message):
        parse_override(text)


def test_a_sweep_is_the_product_of_its_values_and_the_last_changes_fastest():
    assert expand_sweep(["precision=fp16,bf16", "~run.name", "train.seed=range(2)"]) == [
        [f"precision={name}", "~run.name", f"train.seed={seed}"] for name in ("fp16", "bf16") for seed in (0, 1)
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("precision.fp32_layers=[*.mlp,norm],[]", [["*.mlp", "norm"], []]),
        ("data.path=é (1,2).txt,'a,b',c\\,d", ["é (1,2).txt", "a,b", "c,d"]),
        ("run.name=choice('a b',c)", ["a b", "c"]),
        ("precision=glob(*16)", ["bf16", "fp16"]),
    ],
)
def test_each_swept_value_reads_back(text, values):
    assert [parse_override(run[0]).value for run in expand_sweep([text])] == values


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.seed=range(1000000000000)"], "limit"),
        (["train.seed=range(100)", "train.steps=range(1,100)"], "limit"),
        (["train.seed=range(0)"], "no values"),
        (["optimizer.lr=interval(0,1)"], "interval"),
    ],
)
def test_a_sweep_that_cannot_run_is_refused(overrides, message):
    with pytest.raises(Refusal, match=message):
        expand_sweep(overrides)
