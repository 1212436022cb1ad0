"""What the threads of a block do together: branches, calls, shuffles, atomics and products."""

import numpy as np
import pytest

import minipallas as pl
from tests.triton.ptx.programs import run

STORE = "st.global.b32 [%out], %r0;"


def test_each_thread_loops_as_long_as_it_needs():
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    body = f"""add.u32 %r1, %t, 1; mov.u32 %r0, 0;
        again: setp.eq.u32 %p0, %r1, 1; @%p0 bra done;
        add.u32 %r0, %r0, 1; and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 1; @!%p1 bra even;
        mad.lo.u32 %r1, %r1, 3, 1; bra again;
        even: shr.u32 %r1, %r1, 1; bra again;
        done: {STORE}"""
    assert run(body).tolist() == [steps(n) for n in range(1, 65)]


def test_threads_that_parted_meet_at_a_barrier():
    body = f"""setp.lt.u32 %p0, %t, 5; @%p0 bra late; st.shared.b32 [%slot], %t;
        meet: bar.sync 0; xor.b32 %r1, %slot, 252; ld.shared.b32 %r0, [%r1]; {STORE} ret;
        late: st.shared.b32 [%slot], -1; bra meet;"""
    assert run(body).tolist() == [*range(63, 4, -1), *[-1] * 5]


def test_a_call_that_some_threads_make():
    double = """.func (.param .b32 result) double(.param .b32 x) {
        .reg .b32 %r<2>; ld.param.b32 %r0, [x]; add.s32 %r1, %r0, %r0;
        st.param.b32 [result], %r1; ret; }"""
    body = f"""mov.u32 %r0, 7; setp.gt.u32 %p0, %t, 9;
        {{ .param .b32 a; .param .b32 b; st.param.b32 [a], %t;
        @%p0 call.uni (b), double, (a); @%p0 ld.param.b32 %r0, [b]; }} {STORE}"""
    assert run(body, functions=double).tolist() == [2 * t if t > 9 else 7 for t in range(64)]


def test_threads_that_wait_for_each_other():
    body = """setp.lt.u32 %p0, %t, 5; @%p0 bra other; bar.sync 0; ret;
        other: shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;"""
    with pytest.raises(pl.UndefinedBehaviorError, match="wait for each other.*bar.sync.*shfl"):
        run(body)


@pytest.mark.parametrize(
    "instruction, expected",
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", lambda t: t ^ 5),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1", lambda t: t - 3 if t % 32 >= 3 else t),
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1", lambda t: t + 3 if t % 32 < 29 else t),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x181f, -1", lambda t: t // 8 * 8 + 2),
        ("redux.sync.add.s32 %r0, %t, -1", lambda t: sum(range(32)) + t // 32 * 1024),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1", lambda t: [-1, 7][t // 32]),
    ],
)
def test_exchanges_within_a_warp(instruction, expected):
    assert run(f"{instruction}; {STORE}").tolist() == list(map(expected, range(64)))


@pytest.mark.parametrize(
    "modifiers, expected",
    [
        ("max", [0.0, 63]),
        ("min", [-31, 32]),
        ("max.abs", [31, 63]),
        ("min.NaN", [-31, np.nan]),
    ],
)
def test_a_warp_reduces_floats(modifiers, expected):
    x = np.float32([0.0, -0.0, *range(-2, -32, -1), 32, np.nan, *range(34, 64)])
    body = f"ld.global.f32 %r1, [%in]; redux.sync.{modifiers}.f32 %r0, %r1, -1; {STORE}"
    result = run(body, x, np.zeros_like(x))
    np.testing.assert_array_equal(result, np.repeat(expected, 32))
    assert not np.signbit(result[result == 0]).any()


def test_an_atomic_gives_each_thread_its_own_ticket():
    body = """atom.global.add.u32 %r0, [%outputs], 1;
        mad.wide.u32 %d0, %r0, 4, %outputs; st.global.b32 [%d0+4], %r0;"""
    tickets = run(body, out=np.zeros(256, np.int32), blocks=3)
    assert tickets[:193].tolist() == [192, *range(192)]


def test_a_copy_fills_what_it_does_not_read_with_zeros():
    body = f"""rem.u32 %r1, %t, 5; cp.async.ca.shared.global [%slot], [%in], 4, %r1;
        cp.async.wait_all; ld.shared.b32 %r0, [%slot]; {STORE}"""
    expected = [(1 << 8 * (t % 5)) - 1 for t in range(64)]
    assert run(body, np.full(64, -1, np.int32)).view(np.uint32).tolist() == expected


def whole(*shape, seed):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float16)


def pairs(matrix, *corners):
    """Each lane's two neighbours in the 8 by 8 tile at each corner."""
    lanes = [(lane // 4, lane % 4 * 2) for lane in range(32)]
    return np.array(
        [[matrix[i + r, j + c + n] for i, j in corners for n in (0, 1)] for r, c in lanes]
    )


@pytest.mark.parametrize("transposes", [False, True])
def test_ldmatrix(transposes):
    tile = whole(8, 8, seed=0)
    body = f"""ld.global.b32 %r1, [%in]; st.shared.b32 [%slot], %r1; bar.sync 0;
        mad.lo.u32 %r2, %t, 16, %tile;
        ldmatrix.sync.aligned.m8n8.x1{".trans" * transposes}.shared.b16 {{%r0}}, [%r2]; {STORE}"""
    loaded = run(body, tile.reshape(32, 2), np.zeros((32, 2), np.float16))
    np.testing.assert_array_equal(loaded, pairs(tile.T if transposes else tile, (0, 0)))


LEFT = ((0, 0), (8, 0), (0, 8), (8, 8))
LOAD_FACTORS = """ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%in];
    ld.global.v2.b32 {%r4, %r5}, [%in+16];"""
TOTAL = "{%r6, %r7, %r8, %r9}"


def test_mma():
    a, b = whole(16, 16, seed=1), whole(16, 8, seed=2)
    x = np.hstack([pairs(a, *LEFT), pairs(b.T, (0, 0), (0, 8)), np.zeros((32, 4), np.float16)])
    body = f"""{LOAD_FACTORS} mov.f32 %r10, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {TOTAL},
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r10, %r10, %r10, %r10}};
        st.global.v4.b32 [%out], {TOTAL};"""
    total = run(body, x, np.zeros((32, 4), np.float32))
    np.testing.assert_array_equal(total, pairs(a @ b + 1, (0, 0), (8, 0)))


def warp_group_product(before_the_wait=""):
    """The right factor is two 8 by 8 tiles in shared memory, 128 bytes apart and not swizzled."""
    a, b = whole(64, 16, seed=3), whole(16, 8, seed=4)
    x = np.zeros((128, 16), np.float16)
    x[:, :8] = np.vstack([pairs(rows, *LEFT) for rows in np.split(a, 4)])
    x[:64, 8:10] = np.vstack([b[:8].T, b[8:].T]).reshape(64, 2)
    body = f"""{LOAD_FACTORS} st.shared.b32 [%slot], %r4; fence.proxy.async; bar.sync 0;
        shr.u32 %r10, %tile, 4; or.b32 %r10, %r10, 0x80000; cvt.u64.u32 %d0, %r10;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {TOTAL},
            {{%r0, %r1, %r2, %r3}}, %d0, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; {before_the_wait} wgmma.wait_group.sync.aligned 0;
        st.global.v4.b32 [%out], {TOTAL};"""
    expected = np.vstack([pairs(rows, (0, 0), (8, 0)) for rows in np.split(a @ b, 4)])
    return run(body, x, np.zeros((128, 4), np.float32)), expected


def test_wgmma():
    np.testing.assert_array_equal(*warp_group_product())


def test_wgmma_reads_its_factor_until_the_wait():
    with pytest.raises(pl.RaceError, match="st.shared.*wgmma.*before the wait"):
        warp_group_product("bar.sync 0; st.shared.b32 [%slot], 0;")
