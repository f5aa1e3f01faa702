builtin.module attributes {stepwell.format = 1 : i32} {
  host.signature(inputs=((#0, #1), {}),
                 outputs={"sums": #0, "product": #1},
                 fixed_layout=[0])
  host.symbol(s0, low=4, high=64, hint=5)
  func.func @main(%x: !prim.tensor<[s0, 3], f32>, %at: !prim.tensor<[4], i64>) -> (!prim.tensor<[s0, 3], f32>, !prim.tensor<[s0, s0], f32>) {
    %mul, %amax, %0 = prim.fusion(%x, rows=3, length=s0) : !prim.tensor<[s0, 3], f32>, !prim.tensor<[3], f32>, !prim.tensor<[s0, 3], f32> (%x_1: !prim.tensor<[s0, 3], f32>) {
      %1 = scalar.constant(2.0) : !prim.tensor<[s0, 3], f32> loc("model.py":3:0)
      %mul_1 = scalar.mul(%x_1, %1) : !prim.tensor<[s0, 3], f32> loc("model.py":3:0)
      %amax_1 = prim.reduce(%mul_1, dims=[0], identity=[-inf]) : !prim.tensor<[3], f32> (%left: f32, %right: f32) {
        %2 = scalar.max(%left, %right) : f32 loc("model.py":4:0)
        scalar.yield(%2) loc("model.py":4:0)
      } loc("model.py":4:0)
      %mul_2 = prim.materialize(%mul_1, order=[1, 0]) : !prim.tensor<[s0, 3], f32> loc("model.py":5:0)
      %amax_2 = prim.materialize(%amax_1) : !prim.tensor<[3], f32> loc("model.py":4:0)
      %2 = prim.materialize(%mul_1, order=[1, 0]) : !prim.tensor<[s0, 3], f32> loc("model.py":5:0)
      prim.yield(%mul_2, %amax_2, %2)
    } loc("model.py":4:0)
    %index_add = prim.fusion(%mul, %at, %amax, %0, rows=4, length=3) : !prim.tensor<[s0, 3], f32> (%mul_1: !prim.tensor<[s0, 3], f32>, %at_1: !prim.tensor<[4], i64>, %amax_1: !prim.tensor<[3], f32>, %1: !prim.tensor<[s0, 3], f32>) {
      %2 = scalar.constant(0) : !prim.tensor<[4], i64> loc("model.py":4:0)
      %3 = scalar.lt(%at_1, %2) : !prim.tensor<[4], i1> loc("model.py":4:0)
      %4 = prim.iota(s0) : !prim.tensor<[4], i32> loc("model.py":4:0)
      %5 = scalar.cast(%4) : !prim.tensor<[4], i64> loc("model.py":4:0)
      %6 = scalar.add(%at_1, %5) : !prim.tensor<[4], i64> loc("model.py":4:0)
      %7 = scalar.select(%3, %6, %at_1) : !prim.tensor<[4], i64> loc("model.py":4:0)
      %8 = prim.view(%7, index=[d0]) : !prim.tensor<[4, 3], i64> loc("model.py":4:0)
      %index = prim.gather(%mul_1, %8, index=[g0, d1]) : !prim.tensor<[4, 3], f32> loc("model.py":4:0)
      %cumsum = prim.scan(%index, dim=1, identity=[0.0], commutes=true) : !prim.tensor<[4, 3], f32> (%left: f32, %right: f32) {
        %9 = scalar.add(%left, %right) : f32 loc("model.py":4:0)
        scalar.yield(%9) loc("model.py":4:0)
      } loc("model.py":4:0)
      %9 = prim.view(%amax_1, index=[d1]) : !prim.tensor<[4, 3], f32> loc("model.py":4:0)
      %sub = scalar.sub(%cumsum, %9) : !prim.tensor<[4, 3], f32> loc("model.py":4:0)
      %10 = scalar.constant(true) : !prim.tensor<[4, 3], i1> loc("model.py":5:0)
      %inline_asm_elementwise = scalar.inline_asm(%at_1, asm="popc.b64 $0, $1;", constraints="=r,l") : !prim.tensor<[4], i32> loc("model.py":2:0)
      %11 = prim.view(%inline_asm_elementwise, index=[d0]) : !prim.tensor<[4, 3], i32> loc("model.py":5:0)
      %index_add_1 = prim.scatter(%1, %sub, %10, %11, index=[g0, d1], combine="add", strategy="atomics") : !prim.tensor<[s0, 3], f32> loc("model.py":5:0)
      prim.yield(%index_add_1)
    } loc("model.py":4:0)
    %mul_1 = host.view(%mul) : !prim.tensor<[3, s0], f32, strides=[1, 3]> loc("model.py":5:0)
    %matmul = prim.call @aten.matmul.default(%mul, %mul_1, _library=true) : !prim.tensor<[s0, s0], f32> loc("model.py":5:0)
    host.write(%x, %mul) loc("model.py":5:0)
    func.return %index_add, %matmul : !prim.tensor<[s0, 3], f32>, !prim.tensor<[s0, s0], f32>
  }
}
