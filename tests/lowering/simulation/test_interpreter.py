"""The MLIR interpreter that both simulators share, on small modules written as text."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from jaxlib.mlir import ir

from minipallas.core import errors
from minipallas.lowering import simulation as sim


def load(text):
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        return sim.Program(sim.parse(ir.Module.parse(text)), sim.STANDARD_HANDLERS, "test")


def apply(op, types, result, *operands):
    names = ", ".join(f"%{index}" for index in range(len(types)))
    parameters = ", ".join(f"%a{index}: {type_}" for index, type_ in enumerate(types))
    names = names.replace("%", "%a")
    name, _, attributes = op.partition(" ")
    program = load(f"""func.func @f({parameters}) -> {result} {{
      %r = "{name}"({names}) {attributes} : ({", ".join(types)}) -> {result} loc("k.py":7:0)
      return %r : {result} }}""")
    dtypes = [type_.dtype for type_ in program.module.functions["f"].regions[0].argument_types]
    values = [sim.Tensor(np.array(x).astype(dtype)) for x, dtype in zip(operands, dtypes)]
    return program.call("f", values)[0]


@pytest.mark.parametrize(
    ("op", "type_", "x", "y", "expected"),
    [
        ("addi", "i8", 127, 1, -128),
        ("addi", "i4", 7, 1, -8),
        ("addi", "i1", 1, 1, 0),
        ("muli", "i64", 2**62, 4, 0),
        ("divsi", "i32", -7, 2, -3),
        ("floordivsi", "i32", -7, 2, -4),
        ("ceildivsi", "i32", 7, 2, 4),
        ("divui", "i8", -2, 2, 127),
        ("divui", "i4", -2, 2, 7),
        ("remsi", "i32", -7, 2, -1),
        ("remui", "i8", -1, 16, 15),
        ("maxui", "i16", -1, 5, -1),
        ("maxsi", "i1", 1, 0, 0),
        ("shrui", "i4", -8, 3, 1),
        ("shrsi", "i32", -8, 1, -4),
        ("shli", "i8", 3, 7, -128),
        ("addf", "bf16", 256, 1, 256),
        ("mulf", "f8E4M3FN", 1.125, 1.125, 1.25),
        ("maximumf", "f32", np.nan, 1, np.nan),
        ("maxnumf", "f32", np.nan, 1, 1),
        ("remf", "f64", -7, 2, -1),
    ],
)
def test_binary_ops_have_exact_types(op, type_, x, y, expected):
    result = apply(f"arith.{op}", [type_] * 2, type_, x, y)
    np.testing.assert_array_equal(result.data.astype(np.float64), expected)
    assert result.poison is None


def test_zeros_are_ordered_by_sign():
    assert not np.signbit(apply("arith.maximumf", ["f32"] * 2, "f32", -0.0, 0.0).data)
    assert np.signbit(apply("arith.minimumf", ["f32"] * 2, "f32", 0.0, -0.0).data)


@pytest.mark.parametrize(
    ("op", "source", "result", "x", "expected"),
    [
        ("arith.extsi", "i1", "i32", 1, -1),
        ("arith.extui", "i4", "i32", -1, 15),
        ("arith.trunci", "i32", "i1", 2, 0),
        ("arith.trunci", "i32", "i4", 15, -1),
        ("arith.uitofp", "i32", "f64", -1, 2**32 - 1),
        ("arith.fptoui", "f32", "i8", 255.9, -1),
        ("arith.truncf", "f64", "bf16", 1 + 2**-8 + 2**-40, 1 + 2**-7),
        ("arith.bitcast", "i16", "bf16", 0x3F80, 1),
        ("math.ctlz", "i16", "i16", 1, 15),
        ("math.ctlz", "i64", "i64", 0, 64),
        ("math.cttz", "i8", "i8", 0, 8),
        ("math.ctpop", "i4", "i4", -1, 4),
        ("math.round", "f32", "f32", -2.5, -3),
        ("math.roundeven", "f32", "f32", -2.5, -2),
    ],
)
def test_unary_ops(op, source, result, x, expected):
    assert apply(op, [source], result, x).data.astype(np.float64) == expected


def test_every_float_predicate():
    names = [
        "false",
        "oeq",
        "ogt",
        "oge",
        "olt",
        "ole",
        "one",
        "ord",
        "ueq",
        "ugt",
        "uge",
        "ult",
        "ule",
        "une",
        "uno",
        "true",
    ]
    truths = {"eq": "010", "gt": "001", "ge": "011", "lt": "100", "le": "110", "ne": "101"}
    special = {"false": "0000", "ord": "1110", "uno": "0001", "true": "1111"}
    for number, name in enumerate(names):
        expected = special.get(name) or truths[name[1:]] + str(int(name[0] == "u"))
        op, types = f"arith.cmpf <{{predicate = {number}}}>", ["vector<4xf16>"] * 2
        result = apply(op, types, "vector<4xi1>", [0, 1, 2, np.nan], [1] * 4)
        assert "".join(str(int(bit)) for bit in result.data) == expected, name


@pytest.mark.parametrize(
    ("op", "x", "y"),
    [("divsi", 1, 0), ("remsi", -(2**31), -1), ("divui", 1, 0), ("shli", 1, 32), ("shrsi", 1, -1)],
)
def test_undefined_results_are_poison_in_their_own_lane(op, x, y):
    result = apply(f"arith.{op}", ["vector<2xi32>"] * 2, "vector<2xi32>", [x, 8], [y, 2])
    assert list(result.poison != 0) == [True, False]


GUARDED_DIVISION = """
func.func @f(%x: i32, %y: i32, %use: i1) -> i32 {
  %zero = arith.constant 0 : i32
  %q = arith.divsi %x, %y : i32 loc("kernel"("k.py":3:0))
  %safe = arith.select %use, %q, %zero : i32
  %positive = arith.cmpi sgt, %safe, %zero : i32
  %r = scf.if %positive -> i32 { scf.yield %x : i32 } else { scf.yield %zero : i32 }
  return %r : i32
}"""


def test_poison_is_an_error_only_where_it_is_used():
    program = load(GUARDED_DIVISION)
    operands = [sim.Tensor(np.int32(5)), sim.Tensor(np.int32(0))]
    assert program.call("f", [*operands, sim.Tensor(False)])[0].data == 0
    with pytest.raises(errors.UndefinedBehaviorError, match="a branch .*division by zero") as info:
        program.call("f", [*operands, sim.Tensor(True)])
    assert "k.py:3, in kernel" in str(info.value)


def test_loops_switches_and_calls():
    program = load("""
    func.func @pick(%i: index) -> i32 {
      %r = scf.index_switch %i -> i32
      case 1 { %c = arith.constant 10 : i32
               scf.yield %c : i32 }
      default { %c = arith.constant 1 : i32
                scf.yield %c : i32 }
      return %r : i32
    }
    func.func @f(%n: index, %limit: i32) -> i32 {
      %0 = arith.constant 0 : index
      %1 = arith.constant 1 : index
      %zero = arith.constant 0 : i32
      %sum = scf.for %i = %0 to %n step %1 iter_args(%total = %zero) -> i32 {
        %term = func.call @pick(%i) : (index) -> i32
        %next = arith.addi %total, %term : i32
        scf.yield %next : i32
      }
      %r = scf.while (%x = %sum) : (i32) -> i32 {
        %more = arith.cmpi slt, %x, %limit : i32
        scf.condition(%more) %x : i32
      } do { ^body(%x: i32):
        %twice = arith.addi %x, %x : i32
        scf.yield %twice : i32
      }
      return %r : i32
    }""")
    assert program.call("f", [sim.Tensor(np.int64(4)), sim.Tensor(np.int32(50))])[0].data == 52


@pytest.mark.parametrize(
    ("literal", "type_", "expected"),
    [
        ("[1.5, 0x7F80]", "2xbf16", np.array([1.5, np.inf], jnp.bfloat16)),
        ("[-1, 7]", "2xi4", np.array([-1, 7], jnp.int4)),
        ("[true, false]", "2xi1", np.array([True, False])),
        ("-2.0", "2xf8E5M2", np.array([-2, -2], jnp.float8_e5m2)),
        (str([float(i) for i in range(128)]), "128xbf16", np.arange(128).astype(jnp.bfloat16)),
        (str([-3, 4] * 64), "128xi4", np.array([-3, 4] * 64, jnp.int4)),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_dense_constants(literal, type_, expected):
    program = load(f"""func.func @f() -> vector<{type_}> {{
      %c = arith.constant dense<{literal}> : vector<{type_}>
      return %c : vector<{type_}> }}""")
    np.testing.assert_array_equal(program.call("f", [])[0].data, expected, strict=True)


def test_an_unknown_op_is_a_direct_error():
    with pytest.raises(errors.SimulatorGapError, match="does not model other.thing") as info:
        apply("other.thing", ["i32"], "i32", 1)
    assert "k.py:7" in str(info.value)


def test_a_read_of_fresh_memory_is_blamed_only_if_it_is_stored():
    program = load(GUARDED_DIVISION)
    reader = program.module.functions["f"].regions[0].ops[1]
    memory = sim.Memory.fresh((4,), np.dtype(np.float32))
    memory.write(0, sim.Tensor(np.float32(1)))
    memory.write(1, memory.read(0, reader))
    program.check_result(memory, "output 0")
    memory.write(2, memory.read(3, reader))
    with pytest.raises(errors.UndefinedBehaviorError, match="output 0 .* never written"):
        program.check_result(memory, "output 0")
