"""What the PTX interpreter refuses, each beside the nearest kernel that it must accept."""

import numpy as np
import pytest

import minipallas as pl
from minipallas.triton.ptx import block
from tests.triton.ptx.programs import run

STORE = "st.global.b32 [%out], %r0;"
THREADS = np.arange(64)


def swap(distance, between):
    """Each thread reads the word of the thread whose number differs in the bits of `distance`."""
    return f"""st.shared.b32 [%slot], %t; {between}
        xor.b32 %r1, %slot, {4 * distance};
        .loc 1 12 0
        ld.shared.b32 %r0, [%r1]; {STORE}"""


class TestBetweenThreads:
    @pytest.mark.parametrize(
        "distance, between", [(0, ""), (1, "bar.warp.sync -1;"), (32, "bar.sync 0;")]
    )
    def test_ordered(self, distance, between):
        np.testing.assert_array_equal(run(swap(distance, between)), THREADS ^ distance)

    @pytest.mark.parametrize(
        "distance, between", [(1, ""), (1, "membar.cta;"), (32, "bar.warp.sync -1;")]
    )
    def test_a_read_after_a_write(self, distance, between):
        message = f"shared memory: thread 0 writes.*thread {distance} reads"
        with pytest.raises(pl.RaceError, match=message) as caught:
            run(swap(distance, between))
        assert (caught.value.location.file, caught.value.location.line) == ("kernels.py", 12)

    def test_a_write_after_a_read(self):
        with pytest.raises(pl.RaceError, match="reads with ld.shared.*writes with st.shared"):
            run(swap(1, "bar.sync 0;") + "st.shared.b32 [%slot], 0;")

    def test_writes_to_one_element_must_agree(self):
        store = "st.global.b32 [%outputs], {};".format
        assert run(store(7) + store(7))[0] == 7
        with pytest.raises(pl.RaceError, match="out: .*element 0"):
            run(store(7) + store(8))

    def test_neighbouring_bytes_are_apart(self):
        written = run("st.global.b8 [%out], %t;", out=np.zeros(64, np.uint8))
        np.testing.assert_array_equal(written, THREADS)

    def test_a_read_beside_an_atomic(self):
        with pytest.raises(pl.RaceError, match="atomically updates"):
            run("red.global.add.u32 [%outputs], 1; ld.global.b32 %r0, [%outputs];")


class TestAsynchronousCopies:
    COPIES = """cp.async.ca.shared.global [%slot], [%in], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%slot+256], [%in], 4; cp.async.commit_group;"""

    @pytest.mark.parametrize("newest, offset", [(1, 0), (0, 256)])
    def test_after_the_wait(self, newest, offset):
        use = f"cp.async.wait_group {newest}; ld.shared.b32 %r0, [%slot+{offset}]; {STORE}"
        np.testing.assert_array_equal(run(self.COPIES + use), THREADS)

    @pytest.mark.parametrize("wait", ["", "bar.sync 0;", "cp.async.wait_group 1;"])
    def test_before_the_wait(self, wait):
        with pytest.raises(pl.RaceError, match="ld.shared.*cp.async.*before the wait"):
            run(f"{self.COPIES} {wait} ld.shared.b32 %r0, [%slot+256];")

    def test_a_copy_that_was_not_committed(self):
        body = "cp.async.ca.shared.global [%slot], [%in], 4; cp.async.wait_group 0;"
        with pytest.raises(pl.RaceError, match="before the wait"):
            run(f"{body} ld.shared.b32 %r0, [%slot];")

    def test_another_thread_needs_a_barrier_too(self):
        use = f"xor.b32 %r1, %slot, 4; ld.shared.b32 %r0, [%r1]; {STORE}"
        ordered = run(f"{self.COPIES} cp.async.wait_all; bar.sync 0; {use}")
        np.testing.assert_array_equal(ordered, THREADS ^ 1)
        with pytest.raises(pl.RaceError, match="no barrier"):
            run(f"{self.COPIES} bar.sync 0; cp.async.wait_all; {use}")

    def test_a_source_that_changes(self):
        with pytest.raises(pl.RaceError, match="st.global.*before the wait"):
            run("cp.async.ca.shared.global [%slot], [%out], 4; st.global.b32 [%out], 1;")


def in_one_thread(*parts):
    return "setp.ne.u32 %p3, %t, 0; @%p3 ret;" + "".join(parts)


def spin(attempt, then=""):
    return f"again: {attempt}; {then} setp.ne.u32 %p0, %r1, 0; @%p0 bra again;"


class TestBetweenBlocks:
    INCREMENT = "ld.global.b32 %r0, [%out+4]; add.u32 %r0, %r0, 1; st.global.b32 [%out+4], %r0;"
    TAKE = "atom.global.acq_rel.gpu.cas.b32 %r1, [%out], 0, 1"
    RELEASE = "atom.global.acq_rel.gpu.exch.b32 %r2, [%out], 0;"
    COUNT = "atom.global.acq_rel.gpu.add.u32 %r2, [%out], 1;"

    def test_under_a_lock(self):
        assert run(in_one_thread(spin(self.TAKE), self.INCREMENT, self.RELEASE), blocks=3)[1] == 3

    @pytest.mark.parametrize(
        "parts",
        [(INCREMENT,), (spin(TAKE), RELEASE, INCREMENT), (COUNT, INCREMENT, COUNT)],
        ids=["no lock", "released early", "atomics whose answers are ignored"],
    )
    def test_unordered(self, parts):
        with pytest.raises(pl.RaceError, match=r"program \(0, 0, 0\) writes.*program \(1, 0, 0\)"):
            run(in_one_thread(*parts), blocks=2)

    def test_only_the_last_stores_must_agree(self):
        own, common = "st.global.b32 [%out], %block;", "st.global.b32 [%out], 7;"
        assert run(in_one_thread(own, common), blocks=3)[0] == 7
        with pytest.raises(pl.RaceError, match=r"program \(0, 0, 0\) writes.*program \(1, 0, 0\)"):
            run(in_one_thread(common, own), blocks=2)

    def test_each_under_its_own_lock(self):
        own = "mad.wide.u32 %d0, %block, 8, %out;"
        take, release = (x.replace("%out", "%d0") for x in (self.TAKE, self.RELEASE))
        with pytest.raises(pl.RaceError, match="may run together"):
            run(in_one_thread(own, spin(take), self.INCREMENT, release), blocks=2)

    @pytest.mark.parametrize(
        "signal", ["red.release.gpu.global.and.b32", "fence.acq_rel.gpu; st.volatile.global.b32"]
    )
    def test_a_chain_of_flags(self, signal):
        """Block 2 reads what block 0 wrote, although it waits only for block 1."""
        body = f"""mad.wide.u32 %d0, %block, 4, %out;
            {spin("ld.acquire.gpu.global.b32 %r1, [%d0+8]")}
            setp.eq.u32 %p1, %block, 1; @%p1 bra pass; {self.INCREMENT}
            pass: {signal} [%d0+12], 0;"""
        flags = np.int32([0, 0, 0] + [1] * 61)
        assert run(in_one_thread(body), out=flags, blocks=3)[1] == 2

    @pytest.mark.parametrize(
        "attempt",
        [
            TAKE,
            "atom.global.or.b32 %r1, [%out], 1",
            "atom.global.max.u32 %r1, [%out], 1",
            "ld.volatile.global.b32 %r1, [%out]",
        ],
    )
    def test_a_lock_that_is_never_released(self, attempt):
        with pytest.raises(pl.UndefinedBehaviorError, match="waits for a change to out"):
            run(in_one_thread(spin(attempt)), out=np.ones(64, np.int32))

    def test_a_wait_that_counts_its_attempts(self, monkeypatch):
        monkeypatch.setattr(block, "_MOST_POLLS", 300)
        with pytest.raises(pl.UndefinedBehaviorError, match="waits for a change to out"):
            run(in_one_thread(spin(self.TAKE, "add.u32 %r5, %r5, 1;")), blocks=2)

    def test_a_long_loop_of_volatile_loads_is_no_wait(self):
        loop = spin("ld.volatile.global.b32 %r0, [%in+12]", "sub.u32 %r1, %r1, 1;")
        assert run(in_one_thread("mov.u32 %r1, 6000;", loop, STORE))[0] == 3


@pytest.mark.parametrize(
    "body, message",
    [
        ("ld.global.b32 %r0, [%in+4];", "element 64 of x is out of bounds.*thread 63"),
        ("st.global.b32 [%out+-4], 0;", "element -1 of out is out of bounds.*thread 0"),
        ("ld.shared.b32 %r0, [%tile+1024];", "byte 1024 of shared memory is out of bounds"),
        ("red.global.add.u32 [%outputs+256], 1;", "element 64 of out is out of bounds"),
        ("cp.async.ca.shared.global [%slot], [%in+4], 4;", "element 64 of x is out of bounds"),
        ("mov.u64 %d0, 0; ld.global.b32 %r0, [%d0];", "out of bounds"),
        ("ld.global.v2.b32 {%r0, %r1}, [%inputs+4];", "not aligned to 8 B"),
        ("st.global.b32 [%in], 0;", "x is the caller's"),
        ("trap;", "stops the GPU"),
    ],
)
def test_undefined_behaviour(body, message):
    with pytest.raises(pl.UndefinedBehaviorError, match=message):
        run(body)


def test_a_thread_that_is_masked_off_may_point_anywhere():
    body = f"mov.u32 %r0, -1; setp.lt.u32 %p0, %t, 63; @%p0 ld.global.b32 %r0, [%in+4]; {STORE}"
    assert run(body).tolist() == [*range(1, 64), -1]


@pytest.mark.parametrize(
    "instruction",
    [
        "vadd.s32.s32.s32 %r0, %r1, %r2",
        "add.sat.s32 %r0, %r1, %r2",
        "prmt.b32.f4e %r0, %r1, %r2, %r3",
        "mov.u32 %r0, %clock",
        "bar.sync 1, 32",
        "cp.async.bulk.commit_group",
        "mbarrier.init.shared.b64 [%tile], 1",
        "call.uni malloc, ()",
    ],
)
def test_what_is_not_modelled_is_refused_even_if_it_never_runs(instruction):
    with pytest.raises(pl.SimulatorGapError, match=instruction.split()[0]):
        run(f"ret; {instruction};")
