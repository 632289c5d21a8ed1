"""Attention against float64: each option, each pair of options, and the edges."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from attention_model import BF16, OPTIONS, Call, assert_as_good, check, kept, reference, starts_of, with_options
from backends import build_of, emulate
from sampling import THOROUGH, in_sample

import tilewright as tw
from tilewright.library import attention, attention_backward, explain_attention
from tilewright.library.attentions import Decode, Hopper, HopperBackward, Plain, PlainBackward
from tilewright.library.common import operands
from tilewright.simulator import NUM_SMS, launch
from tilewright.targets import TARGETS

EXCLUSIVE = [*combinations(("f16", "f32", "fp8"), 2), ("top_left", "bottom_right"), ("table", "pointers")]
PAIRS = [pair for pair in combinations(OPTIONS, 2) if pair not in EXCLUSIVE]
PLAIN = {"choice": Plain(), "backward_choice": PlainBackward()}
ALWAYS_REORDERED = r"several_jobs|many_options|each_option.*(deterministic|packed)"


@pytest.fixture
def launched(monkeypatch, request):
    """Assembling every variant would take minutes. The GPU's tests do so, and here only those with head sizes.

    The other orders in which blocks may draw their jobs take several runs more, so only a sample of tests tries them.
    """
    run_on_host, assembles = tw.Kernel.run_on_host, "v_size" in request.fixturenames
    if not (re.search(ALWAYS_REORDERED, request.node.name) or in_sample(request.node.name, 6)):
        monkeypatch.setattr(launch, "_try_other_orders", lambda runs, initial: None)

    def checked(kernel, call, checks):
        run_on_host(kernel, call, checks=True)
        assert not assembles or kernel.build(**call.values).cubin

    monkeypatch.setattr(tw.Kernel, "run_on_host", checked)


def is_wanted(place, is_sampled):
    """A GPU runs the whole of a table."""
    return THOROUGH or is_sampled or place.__name__ == "Gpu"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(BF16)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(run, name):
    check(run, with_options(name))


@pytest.mark.parametrize(
    "names",
    [
        ("packed", "grouped", "bias", "alibi", "softcap", "sinks", "dropout", "window", "v_size"),
        ("decode", "table", "grouped", "bias", "alibi", "softcap", "sinks", "dropout", "window", "fp8"),
        ("packed", "pointers", "bottom_right", "bias", "f16"),
    ],
    ids="+".join,
)
def test_many_options_at_once(run, names):
    check(run, with_options(*names))


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_each_pair_of_options(run_on_gpu, pair):
    check(run_on_gpu, with_options(*pair))


@pytest.mark.parametrize(("size", "v_size"), [(32, 32), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_head_sizes(run, size, v_size):
    check(run, Call(size=size, v_size=v_size, heads=1, kv_heads=1, keywords={"causal": "bottom_right"}))


@pytest.mark.parametrize(
    "keywords",
    [
        {"choice": Hopper(), "backward_choice": HopperBackward(stages=3), "causal": "top_left"},
        {"choice": Hopper(), "backward_choice": HopperBackward(stages=3), "window": (100, 30)},
    ],
    ids=["causal", "window"],
)
def test_blocks_take_several_jobs_in_sections(run, keywords):
    check(run, Call(q_lengths=(400,), k_lengths=(530,), heads=6, kv_heads=3, size=128, keywords=keywords))


@pytest.mark.parametrize(
    ("batch", "length", "size", "tiles"),
    [
        (64, 197, 64, (2, 208)),
        (64, 256, 64, (2, 128)),
        (64, 384, 64, (3, 128)),
        (64, 384, 72, (3, 96)),
        (64, 384, 160, (2, 64)),
        (64, 1100, 136, (2, 96)),
        (1, 200, 256, (1, 64)),
        (64, 380, 256, (2, 48)),
        (64, 1030, 256, (2, 80)),
        (1, 128, 128, (1, 128)),
        (1, 130, 48, (1, 128)),
    ],
)
def test_the_forward_tiles_suit_the_lengths_and_the_number_of_jobs(run, batch, length, size, tiles):
    q = np.empty((batch, 1, length, size), BF16)
    choice = eval(re.search(r"Hopper\(.*?\)", explain_attention(q, q, q))[0])
    assert (choice.consumers, choice.keys) == tiles
    check(run, Call((min(length, 400),), (length,), 1, 1, size, keywords={"choice": choice}))


@pytest.mark.only_if(holds=lambda run, options, shares, **_: is_wanted(run, ("packed" in options) == (shares == 2)))
@pytest.mark.parametrize("choice", [HopperBackward(), PlainBackward()], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("options", [("top_left",), ("packed", "f16", "v_size", "deterministic")], ids="+".join)
@pytest.mark.parametrize(("shares", "size"), [(2, 64), (4, 128)])
def test_the_heads_of_a_group_are_shared_among_jobs(run, choice, options, shares, size):
    call = with_options(*options).with_options({"keywords": {"backward_choice": replace(choice, shares=shares)}})
    check(run, replace(call, heads=8, kv_heads=2, size=size))


def test_only_few_long_jobs_are_shared(as_on_hopper):
    def shares(batch, heads=8, keys=512):
        q, k = np.empty((batch, heads, 512, 128), BF16), np.empty((batch, 1, keys, 128), BF16)
        return int(re.search(r"shares=(\d+)", explain_attention(q, k, k, causal="bottom_right"))[1])

    assert shares(1) > 1 and shares(64) == 1
    assert shares(1, heads=71, keys=128) == 71 and shares(1, heads=71, keys=4096) == 1  # The second would take 284 MiB.


@pytest.mark.parametrize("size", [40, 80, 128, 192])
@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_packed_sequences_end_anywhere_in_a_tile(run, size, causal):
    q_lengths, k_lengths = (1, 0, 71, 128, 64, 9, 0, 263), (135, 5, 0, 128, 8, 257, 0, 521)
    check(run, Call(q_lengths, k_lengths, 1, 1, size, packed=True, keywords={"causal": causal}))


@pytest.mark.parametrize("backward", [HopperBackward(), HopperBackward(shares=2), PlainBackward()], ids=str)
def test_a_packed_sequence_feels_nothing_of_the_rows_around_it(run, backward):
    """Its neighbours and the rows outside every sequence hold NaN, and the first starts after whole tiles of those."""
    starts, own, total = np.array([300, 333, 504, 530], np.int32), slice(333, 504), 600
    clean = [normal(1, heads, 171, 64, seed=seed) for seed, heads in enumerate((2, 1, 1, 2))]
    q, k, v, do = (np.full((1, x.shape[1], total, 64), np.nan, BF16) for x in clean)
    for whole, part in zip((q, k, v, do), clean):
        whole[:, :, own] = part
    named = {"q_starts": starts, "k_starts": starts, "backward_choice": backward}
    found = dict(zip(("o", "lse"), run(attention, q, k, v, return_lse=True, **named)))
    found |= zip(("dq", "dk", "dv"), run(attention_backward, do, q, k, v, found["o"], found["lse"], **named))
    assert all((x[:, :, :300] == 0).all() and (x[:, :, 530:] == 0).all() for x in found.values())
    inside = {name: x[:, :, own] for name, x in found.items()}
    assert_as_good(inside, reference(*clean), reference(*clean, rounded=BF16))


def test_a_first_sequence_that_starts_late_is_computed_once(run):
    starts, (q, k, v, do) = np.array([300, 500], np.int32), (normal(1, 1, 500, 64, seed=seed) for seed in range(4))
    named = {"q_starts": starts, "k_starts": starts}
    o, lse = run(attention, q, k, v, return_lse=True, **named)
    found = dict(zip(("dq", "dk", "dv"), run(attention_backward, do, q, k, v, o, lse, **named)))
    assert_as_good(found, reference(q, k, v, do, **named), reference(q, k, v, do, rounded=BF16, **named))


@pytest.mark.parametrize(
    ("choice", "message"),
    [(HopperBackward(shares=3), "must divide the 4 heads"), (HopperBackward(queries=128), "take 64 queries")],
)
def test_a_backward_choice_that_does_not_suit_is_refused(as_on_hopper, choice, message):
    q, k, starts = normal(1, 4, 9, 32), normal(1, 1, 9, 32), starts_of([9])
    with pytest.raises(tw.LaunchError, match=message):
        explain_attention(q, k, k, q_starts=starts, k_starts=starts, backward_choice=choice)


@pytest.mark.only_if(holds=lambda run, size, options: is_wanted(run, (size == 256) == (len(options) == 1)))
@pytest.mark.parametrize(
    "options", [("softcap", "grouped"), ("dropout",), ("packed",), ("bias", "dropout")], ids="+".join
)
@pytest.mark.parametrize("size", [192, 256])
def test_the_backward_tiles_of_wide_heads(run, size, options):
    check(run, replace(with_options(*options), size=size, v_size=size))


@pytest.mark.parametrize(("size", "packed"), [(64, False), (128, False), (72, True)])
def test_the_emitted_code_in_the_emulator(as_on_hopper, monkeypatch, size, packed):
    def run_on_host(kernel, call, checks):
        plan = kernel.plan(call, TARGETS["sm_90a"], NUM_SMS)
        emulate(plan, build_of(plan).lowered, {name: call.values[name] for name in plan.tensors})

    monkeypatch.setattr(tw.Kernel, "run_on_host", run_on_host)
    monkeypatch.setattr(operands, "HOST", operands.TargetMachine(TARGETS["sm_90a"], 1))
    call = Call((200,), (150,), heads=1, kv_heads=1, size=size, packed=packed, keywords={"causal": "top_left"})
    check(lambda function, *arguments, **named: function(*arguments, **named), call)


def test_any_strides_and_an_odd_size(run):
    check(run, Call(size=20, strided=True, keywords={"causal": "bottom_right", "scale": -0.3}))


@pytest.mark.parametrize("shape", [(2, 2, 150, 200), (2, 1, 1, 200), (150, 1)], ids=str)
def test_the_gradient_of_a_bias_has_its_shape(run, shape):
    check(run, Call(keywords={"bias": np.random.default_rng(1).standard_normal(shape).astype(np.float32)}))


def test_the_log_sum_exp_has_a_gradient(run):
    q, k, v, _ = Call().inputs(np.random.default_rng(0))
    do, dlse = np.broadcast_to(np.ones((), BF16), q.shape), normal(*q.shape[:3]).astype(np.float32)
    o, lse = run(attention, q, k, v, return_lse=True)
    found = dict(zip(("dq", "dk", "dv"), run(attention_backward, do, q, k, v, o, lse, dlse)))
    assert_as_good(found, reference(q, k, v, do, dlse), reference(q, k, v, do, dlse, rounded=BF16))


@pytest.mark.parametrize("choice", [Hopper(), Plain(), Decode()], ids=lambda x: type(x).__name__)
class TestRowsThatMissKeys:
    def test_five_queries_on_two_keys(self, run, choice):
        q, k, v = normal(1, 1, 5, 128), normal(1, 1, 2, 128), normal(1, 1, 2, 128, seed=1)
        o, lse = run(attention, q, k, v, causal="bottom_right", return_lse=True, choice=choice)
        assert not o[0, 0, :3].any() and (lse[0, 0, :3] == -np.inf).all()
        np.testing.assert_array_equal(o[0, 0, 3], v[0, 0, 0])

    def test_the_first_half_of_the_keys_masked(self, run, choice):
        q, k, v = normal(1, 1, 16, 64), normal(1, 1, 32, 64), normal(1, 1, 32, 64, seed=1)
        bias = np.where(np.arange(32) < 16, -np.inf, 0).astype(np.float32)
        choice = Hopper(keys=16) if isinstance(choice, Hopper) else type(choice)(keys=16)
        found = {"o": run(attention, q, k, v, bias=bias, choice=choice)}
        seen = q, k[:, :, 16:], v[:, :, 16:]
        assert_as_good(found, reference(*seen), reference(*seen, rounded=BF16))


def test_queries_that_see_no_key_have_no_gradient(run):
    found = check(run, Call(q_lengths=(200,), k_lengths=(2,), size=128, keywords={"causal": "bottom_right"}))
    assert not found["dq"][:, :, :198].any()


def test_keys_of_a_sequence_without_queries_have_no_gradient(run):
    found = check(run, Call(q_lengths=(0, 8), k_lengths=(16, 8), size=256, packed=True))
    assert not found["dk"][:, :, :16].any() and not found["dv"][:, :, :16].any()


def test_empty_sequences_with_grouped_heads(run):
    check(run, Call(q_lengths=(0, 1, 0, 1), k_lengths=(0, 3, 0, 5), heads=9, kv_heads=3, packed=True))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(run, queries, keys):
    found = check(run, Call(q_lengths=(queries,), k_lengths=(keys,)))
    assert not any(found[name].any() for name in ("o", "dq", "dk", "dv"))


@pytest.mark.parametrize("keywords", [{}, PLAIN], ids=["chosen", "plain"])
def test_nan_in_the_next_packed_sequence_does_not_leak(run, keywords):
    q, k, v, do = (normal(1, 2, 90, 64, seed=seed) for seed in range(4))
    first = [x[:, :, :21].copy() for x in (q, k, v, do)]
    for x in (q, k, v, do):
        x[:, :, 21:] = np.nan
    named = {"q_starts": starts_of([21, 69]), "k_starts": starts_of([21, 69]), **keywords}
    o, lse = run(attention, q, k, v, return_lse=True, **named)
    found = zip(("o", "dq", "dk", "dv"), (o, *run(attention_backward, do, q, k, v, o, lse, **named)))
    assert_as_good({name: x[:, :, :21] for name, x in found}, reference(*first), reference(*first, rounded=BF16))


def test_dropout_keeps_its_share_with_no_pattern():
    masks = np.stack([kept(seed, 0.3, 0, head, 512, 512) for seed, head in ((1, 0), (1, 1), (2, 0))]) - 0.7
    pairs = [(masks[0], masks[1]), (masks[0], masks[2]), (masks[0], masks[0].T)]
    pairs += [(masks[0], np.roll(masks[0], 1, axis)) for axis in (0, 1)]
    assert abs(masks.mean()) < 0.002 and max(abs((a * b).mean()) for a, b in pairs) < 0.002


def test_the_dispatcher_says_why(as_on_hopper, monkeypatch):
    q, one = normal(1, 2, 256, 128), normal(1, 2, 1, 128)
    assert "forward: Hopper(" in (text := explain_attention(q, q, q)) and "backward: HopperBackward(" in text
    assert "forward: Decode(" in explain_attention(one, q, q)
    assert "Plain(queries=128, keys=64, warps=8), because `k` is" in explain_attention(q, q[..., ::-1], q)
    monkeypatch.setattr(operands, "HOST", operands.TargetMachine(TARGETS["sm_80"], 4))
    assert explain_attention(q, q, q).count("because sm_80 has no `wgmma`") == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"causal": True}, "'top_left' or 'bottom_right'"),
        ({"window": (1, 1)}, "set `align`"),
        ({"causal": "lower"}, "`causal` is False"),
        ({"causal": "top_left", "window": (-1, 0)}, "at least 0"),
        ({"dropout": 0.5}, "integer `seed`"),
        ({"dropout": 1.0, "seed": 0}, "less than 1"),
        ({"softcap": -1.0}, "positive"),
        ({"softcap": 1e39}, "finite `f32`"),
        ({"scale": -1e39}, "finite `f32`"),
        ({"bias": np.zeros((3, 9), np.float32)}, "must broadcast"),
        ({"bias": np.ones((4, 9), bool)}, "pass booleans as `mask=`"),
        ({"mask": np.ones((4, 9), np.float32)}, "must be bool.* as `bias=`"),
        ({"mask": np.ones((4, 9), np.int64)}, "must be bool"),
        ({"mask": np.ones((4, 8), bool)}, "must broadcast"),
        ({"layout": "sbhd"}, "'bhsd' or 'bshd'"),
        ({"layout": "bshd", "q": normal(4, 2, 32)}, "batch, length, heads, dim"),
        ({"q": normal(1, 2, 4, 32).astype(np.float32)}, "`k` must be f32"),
        ({"q_starts": starts_of([4])}, "go together"),
        ({"lengths": np.zeros(1, np.int32)}, "pages need"),
        ({"k": normal(1, 3, 9, 32), "v": normal(1, 3, 9, 32)}, "do not divide"),
        ({"v": normal(1, 2, 9, 264)}, "1 to 256"),
        ({"q": normal(2, 4, 32)}, "batch, heads, length, dim"),
        ({"dtype": "f32", "choice": Hopper()}, "cannot run this call"),
        ({"choice": Hopper(padding=48)}, "16, 32 or 64"),
        ({"choice": Hopper(), "q_starts": starts_of([4]), "k_starts": starts_of([9])}, "set `padding` to 64"),
    ],
)
def test_faulty_calls(as_on_hopper, keywords, message):
    with pytest.raises(tw.LaunchError, match=message):
        attention(**{"q": normal(1, 2, 4, 32), "k": normal(1, 2, 9, 32), "v": normal(1, 2, 9, 32)} | keywords)


@pytest.mark.parametrize(("given", "meant"), [("is_causal", "causal"), ("dropout_p", "dropout")])
def test_a_keyword_of_pytorch_leads_to_ours(given, meant):
    with pytest.raises(TypeError, match=f"did you mean `{meant}`"):
        attention(*[normal(1, 2, 4, 32)] * 3, **{given: 0})
