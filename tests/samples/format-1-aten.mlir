builtin.module attributes {stepwell.format = 1 : i32} {
  host.signature(inputs=((#0, #1), {}),
                 outputs={"sums": #0, "product": #1})
  host.symbol(s0, low=4, high=64, hint=5)
  func.func @main(%x: !prim.tensor<[s0, 3], f32>, %at: !prim.tensor<[4], i64>) -> (!prim.tensor<[s0, 3], f32>, !prim.tensor<[s0, s0], f32>) {
    %inline_asm_elementwise = aten.call @stepwell.inline_asm_elementwise.default([%at], "popc.b64 $0, $1;", "=r,l", ["int32"], 1) : !prim.tensor<[4], i32> loc("model.py":2:0)
    %mul = aten.call @aten.mul_.Tensor(%x, 2) : !prim.tensor<[s0, 3], f32> loc("model.py":3:0)
    %index = aten.call @aten.index.Tensor(%mul, [%at]) : !prim.tensor<[4, 3], f32> loc("model.py":4:0)
    %cumsum = aten.call @aten.cumsum.default(%index, 1) : !prim.tensor<[4, 3], f32> loc("model.py":4:0)
    %amax = aten.call @aten.amax.default(%mul, [0]) : !prim.tensor<[3], f32> loc("model.py":4:0)
    %sub = aten.call @aten.sub.Tensor(%cumsum, %amax) : !prim.tensor<[4, 3], f32> loc("model.py":4:0)
    %index_add = aten.call @aten.index_add.default(%mul, 0, %inline_asm_elementwise, %sub) : !prim.tensor<[s0, 3], f32> loc("model.py":5:0)
    %t = aten.call @aten.t.default(%mul) : !prim.tensor<[3, s0], f32, strides=[1, 3]> loc("model.py":5:0)
    %matmul = aten.call @aten.matmul.default(%mul, %t) : !prim.tensor<[s0, s0], f32> loc("model.py":5:0)
    func.return %index_add, %matmul : !prim.tensor<[s0, 3], f32>, !prim.tensor<[s0, s0], f32>
  }
}
