// PIPELINE: decompose

// Broadcasting and promotion become explicit. A 16-bit op is done in f32, and rounded by an implicit cast.
// CHECK: %[[WIDE:.*]] = scalar.cast(%x) : !prim.tensor<[2, 3], f32>
// CHECK: %[[SPREAD:.*]] = prim.view({{.*}}, index=[d1]) : !prim.tensor<[2, 3], f32>
// CHECK: %[[SUM:.*]] = scalar.add(%[[WIDE]], %[[SPREAD]])
// CHECK: scalar.cast(%[[SUM]], implicit=true) : !prim.tensor<[2, 3], bf16>
// CHECK: prim.materialize
func.func @main(%x: !prim.tensor<[2, 3], bf16>, %y: !prim.tensor<[3], i8>) -> !prim.tensor<[2, 3], bf16> {
  %sum = aten.call @aten.add.Tensor(%x, %y) : !prim.tensor<[2, 3], bf16>
  func.return %sum : !prim.tensor<[2, 3], bf16>
}
// -----
// A write through a view gives the whole tensor a new value, and the argument gets it at the end.
// CHECK: prim.view(%x, index=[d0 + 2])
// CHECK: prim.pad({{.*}}, %x, index=[d0 - 2]) : !prim.tensor<[6], f32>
// CHECK: host.write(%x,
// CHECK-NOT: aten.call
func.func @main(%x: !prim.tensor<[6], f32>) {
  %tail = aten.call @aten.slice.Tensor(%x, 0, 2, 6) : !prim.tensor<[4], f32>
  %same = aten.call @aten.neg_.default(%tail) : !prim.tensor<[4], f32>
  func.return
}
// -----
// A random op stays a call, and stays even though nothing uses it.
// CHECK: prim.call @aten.rand.default([4], _ordered=true)
func.func @main() {
  %noise = aten.call @aten.rand.default([4]) : !prim.tensor<[4], f32>
  func.return
}
