import math
import re
import struct

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from launcher.formats import FORMATS

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def rows(text):
    return {cells[0]: cells[1:] for cells in (re.split(r"\s{2,}", line) for line in text.splitlines())}


@pytest.mark.parametrize("name", TYPES)
@settings(derandomize=True, deadline=None, max_examples=300)
@given(value=st.floats(width=32, allow_nan=False) | st.floats(-(2.0**17), 2.0**17, width=32))
@example(value=65519.0)
@example(value=65520.0)
@example(value=2.0**-25)
@example(value=3 * 2.0**-25)
@example(value=2.0**-14 - 2.0**-25)
@example(value=1 + 2.0**-8)
@example(value=1 + 3 * 2.0**-8)
def test_rounding_and_bits_are_torchs(name, value):
    stored = torch.tensor([value], dtype=torch.float32).to(TYPES[name])
    assert FORMATS[name].round(value) == stored.item()
    assert "".join(FORMATS[name].bits(value)) == "".join(f"{b:08b}" for b in stored.view(torch.uint8).tolist()[::-1])


@settings(derandomize=True, deadline=None)
@given(st.floats(2.0**-14, 65504))
def test_doubles_are_rounded_once_and_tf32_has_fp16s_precision(value):
    assert FORMATS["tf32"].round(value) == FORMATS["fp16"].round(value) == float(np.float16(value))
    assert FORMATS["fp32"].round(value) == struct.unpack("f", struct.pack("f", value))[0]


def test_limits_are_torchs():
    for name, dtype in TYPES.items():
        found, known = FORMATS[name], torch.finfo(dtype)
        assert (found.largest, found.smallest_normal, found.smallest) == (known.max, known.tiny, known.tiny * known.eps)
        assert found.round(1.7976931348623157e308) == math.inf


def test_the_table(halfstep):
    found = rows(halfstep("formats").out)
    assert found["fp16"][:5] == ["1/5/10", "65504", "6.10e-05", "5.96e-08", "2^-10"]
    assert found["bf16"][:3] == ["1/8/7", "3.39e+38", "1.18e-38"]
    assert [name for name in FORMATS if "V100" in found[name][-1]] == ["fp16"]
    assert [name for name in FORMATS if "A100" in found[name][-1]] == ["tf32", "bf16", "fp16"]


@pytest.mark.parametrize(
    ("value", "fp16"),
    [
        ("0.1", ["0", "01011", "1001100110", "0.09997558594", "-2.44e-05", "0.000244"]),
        ("-1e-8", ["1", "00000", "0000000000", "-0", "1e-08", "1", "flushed to zero"]),
        ("-2^-24", ["1", "00000", "0000000001", "-5.960464478e-08", "0", "0", "subnormal, exact"]),
        ("70000", ["0", "11111", "0000000000", "inf", "overflows"]),
        ("0", ["0", "00000", "0000000000", "0", "0", "0", "exact"]),
        ("nan", ["0", "11111", "1000000000", "nan"]),
    ],
)
def test_a_value(halfstep, value, fp16):
    assert rows(halfstep("formats", value).out.partition("\n\n")[2])["fp16"] == fp16


@pytest.mark.parametrize("value", ["ten", "", "2^5000", "1e999", "1e-999", "0^-1", "--jsn"])
def test_what_is_no_number_is_refused(halfstep, value):
    assert "is not a number" in halfstep("formats", value).refusal
