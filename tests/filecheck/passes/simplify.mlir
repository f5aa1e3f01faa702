// PIPELINE: simplify

// Flattening a tensor and cutting it up again is no view at all.
// CHECK-NOT: prim.view
// CHECK: func.return %x
host.symbol(s0, hint=8)
func.func @main(%x: !prim.tensor<[s0, 6], f32>) -> !prim.tensor<[s0, 6], f32> {
  %flat = prim.view(%x, index=[floordiv(d0, 6), mod(d0, 6)]) : !prim.tensor<[6 * s0], f32>
  %back = prim.view(%flat, index=[6 * d0 + d1]) : !prim.tensor<[s0, 6], f32>
  func.return %back : !prim.tensor<[s0, 6], f32>
}
// -----
// Equal ops merge, but casts to different types do not. Adding 0.0 turns -0.0 into 0.0, so it stays.
// CHECK: scalar.cast(%x) : !prim.tensor<[4], f16>
// CHECK: scalar.cast(%x) : !prim.tensor<[4], bf16>
// CHECK-NOT: scalar.cast
// CHECK: scalar.add(%x,
func.func @main(%x: !prim.tensor<[4], f32>) -> (!prim.tensor<[4], f16>, !prim.tensor<[4], bf16>, !prim.tensor<[4], f16>, !prim.tensor<[4], f32>) {
  %a = scalar.cast(%x) : !prim.tensor<[4], f16>
  %b = scalar.cast(%x) : !prim.tensor<[4], bf16>
  %c = scalar.cast(%x) : !prim.tensor<[4], f16>
  %zero = scalar.constant(0.0) : !prim.tensor<[4], f32>
  %d = scalar.add(%x, %zero) : !prim.tensor<[4], f32>
  func.return %a, %b, %c, %d : !prim.tensor<[4], f16>, !prim.tensor<[4], bf16>, !prim.tensor<[4], f16>, !prim.tensor<[4], f32>
}
// -----
// CHECK-NOT: prim.view
// CHECK: prim.scan(%x, dim=0, reverse=true)
// CHECK-NOT: prim.view
func.func @main(%x: !prim.tensor<[9], f32>) -> !prim.tensor<[9], f32> {
  %backwards = prim.view(%x, index=[8 - d0]) : !prim.tensor<[9], f32>
  %sums = prim.scan(%backwards, dim=0) : !prim.tensor<[9], f32> (%a: f32, %b: f32) {
    %sum = scalar.add(%a, %b) : f32
    scalar.yield(%sum)
  }
  %forwards = prim.view(%sums, index=[8 - d0]) : !prim.tensor<[9], f32>
  func.return %forwards : !prim.tensor<[9], f32>
}
