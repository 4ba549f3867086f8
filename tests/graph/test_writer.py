"""The graph index, the node writer, and rewriting by rule."""

import numpy as np
import onnx.parser

from detrt.graph.index import GraphIndex
from detrt.graph.writer import NodeWriter, rewrite
from detrt.runtime.cpu.session import open_session

X = {"x": np.float32([-1, 2])}


def parsed(body):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> g (float[2] x) => (float[2] y) <float two = {{2}}> {{ {body} }}'
    )


def op_types(model):
    return [node.op_type for node in model.graph.node]


def double_negation(index, writer, node):
    chain = index.chain(node.output[0], "Neg", "Neg")
    return writer.add("Identity", chain[-1].input[0]) if chain else None


def identity(index, writer, node):
    return (
        writer.add("Mul", node.input[0], writer.constant("one", np.float32(1))) if node.op_type == "Identity" else None
    )


def test_the_index_knows_each_tensors_producer_consumers_and_value():
    index = GraphIndex(parsed("a = Mul (x, two)  b = Relu (a)  c = Neg (b)  y = Add (a, c)").graph)
    assert index.producer["b"].op_type == "Relu"
    assert [node.op_type for node in index.consumers("a")] == ["Relu", "Add"]
    assert index.consumers("y") == []
    assert index.sole_consumer("b", "Neg") == index.producer["c"]
    assert index.sole_consumer("b", "Relu") is None
    assert index.sole_consumer("a") is None
    assert index.value("two") == 2
    assert index.shapes["x"] == [2]
    assert index.upstream(["b"]) == {"b", "a", "x", "two"}
    assert index.chain("c", "Neg", "Relu") == [index.producer["c"], index.producer["b"]]
    assert index.chain("c", "Neg", "Mul") == []


def test_a_writer_stores_a_constant_once():
    model = parsed("y = Neg (x)")
    writer = NodeWriter(model.graph, "new")
    writer.add("Neg", writer.reshape(writer.reshape("x", 2), 2), output="y")
    writer.finish()
    assert [tensor.name for tensor in model.graph.initializer] == ["two", "new/(2,)"]
    np.testing.assert_equal(open_session(model).run(None, X), [[1, -2]])


def test_a_rewrite_drops_the_nodes_that_only_the_replaced_one_needed():
    model = parsed("a = Neg (x)  y = Neg (a)")
    rewrite(model, double_negation)
    assert op_types(model) == ["Identity"]

    shared = parsed("a = Neg (x)  b = Neg (a)  y = Sub (a, b)")
    rewrite(shared, double_negation)
    assert op_types(shared) == ["Neg", "Identity", "Sub"]
    np.testing.assert_equal(open_session(shared).run(None, X), [[2, -4]])


def test_a_rewrite_keeps_a_node_that_only_a_branch_reads():
    model = parsed("""a = Neg (x)  b = Neg (a)  outer = Relu (b)  yes = Constant <value = bool {1}> ()
        y = If (yes) <then_branch = t () => (float[2] p) { p = Abs (outer) },
                      else_branch = e () => (float[2] q) { q = Abs (outer) }>""")
    rewrite(model, double_negation)
    np.testing.assert_equal(open_session(model).run(None, X), [[0, 2]])


def test_each_rule_sees_what_the_one_before_wrote():
    model = parsed("a = Neg (x)  y = Neg (a)")
    rewrite(model, identity, double_negation, identity)
    assert op_types(model) == ["Mul"]
    np.testing.assert_equal(open_session(model).run(None, X), [[-1, 2]])
