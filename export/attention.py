"""Attention as one node, which every engine can take.

The node has the name of ONNX Runtime's fused kernel, which ONNX Runtime therefore uses. The graph also defines
it as a function of standard operators, which other engines, TensorRT among them, inline and fuse in their own way.
"""

import onnx

DOMAIN = "com.microsoft"
DEFINITION = f"""
<domain: "{DOMAIN}", opset_import: ["" : 20]>
MultiHeadAttention <num_heads, scale> (queries, keys, values) => (mixed) {{
    same = Constant <value_ints = [0, 0]> ()
    rest = Constant <value_ints = [-1]> ()
    count = Constant <value_int: int = @num_heads> ()
    heads = Reshape(count, rest)
    split = Concat <axis = 0> (same, heads, rest)
    joined = Concat <axis = 0> (same, rest)
    q_split = Reshape(queries, split)
    k_split = Reshape(keys, split)
    v_split = Reshape(values, split)
    q = Transpose <perm = [0, 2, 1, 3]> (q_split)
    k = Transpose <perm = [0, 2, 3, 1]> (k_split)
    v = Transpose <perm = [0, 2, 1, 3]> (v_split)
    factor = Constant <value_float: float = @scale> ()
    typed_factor = CastLike(factor, queries)
    scaled = Mul(q, typed_factor)
    logits = MatMul(scaled, k)
    weights = Softmax <axis = -1> (logits)
    by_head = MatMul(weights, v)
    by_token = Transpose <perm = [0, 2, 1, 3]> (by_head)
    mixed = Reshape(by_token, joined)
}}
"""


def define_attention(model: onnx.ModelProto) -> None:
    if any(node.domain == DOMAIN for node in model.graph.node):
        model.functions.append(onnx.parser.parse_function(DEFINITION))
