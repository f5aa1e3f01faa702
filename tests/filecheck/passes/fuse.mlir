// PIPELINE: decompose,simplify,split-reductions,fuse

// A reduction down the columns and its user share a kernel, which walks the result column by column.
// CHECK: prim.fusion(%x, rows=8, length=5)
// CHECK: prim.reduce
// CHECK: prim.materialize({{.*}}, order=[1, 0])
// CHECK-NOT: prim.fusion
func.func @main(%x: !prim.tensor<[5, 8], f32>) -> !prim.tensor<[5, 8], f32> {
  %peak = aten.call @aten.amax.default(%x, [0]) : !prim.tensor<[8], f32>
  %below = aten.call @aten.sub.Tensor(%x, %peak) : !prim.tensor<[5, 8], f32>
  func.return %below : !prim.tensor<[5, 8], f32>
}
// -----
// One long row cannot fill a GPU, so it is reduced in parts.
// CHECK: prim.fusion(%x, rows=128, length=8192)
// CHECK: prim.fusion(%partial{{.*}}, rows=1, length=128)
func.func @main(%x: !prim.tensor<[1048576], f32>) -> !prim.tensor<[], f32> {
  %sum = aten.call @aten.sum.default(%x) : !prim.tensor<[], f32>
  func.return %sum : !prim.tensor<[], f32>
}
