// PIPELINE: decompose,pin-roundings,fuse,elide-roundings

// Between two fused ops the value stays in f32.
// CHECK: %[[SQUARE:.*]] = scalar.mul(
// CHECK-NEXT: scalar.exp(%[[SQUARE]])
func.func @main(%x: !prim.tensor<[4], bf16>) -> !prim.tensor<[4], bf16> {
  %square = aten.call @aten.mul.Tensor(%x, %x) : !prim.tensor<[4], bf16>
  %grown = aten.call @aten.exp.default(%square) : !prim.tensor<[4], bf16>
  func.return %grown : !prim.tensor<[4], bf16>
}
// -----
// A floor could see the difference, so here it is rounded.
// CHECK: scalar.mul({{.*}}, exact=true)
// CHECK-NEXT: scalar.cast({{.*}}) : !prim.tensor<[4], bf16>
// CHECK-NEXT: scalar.cast({{.*}}) : !prim.tensor<[4], f32>
// CHECK-NEXT: scalar.floor
func.func @main(%x: !prim.tensor<[4], bf16>) -> !prim.tensor<[4], bf16> {
  %square = aten.call @aten.mul.Tensor(%x, %x) : !prim.tensor<[4], bf16>
  %whole = aten.call @aten.floor.default(%square) : !prim.tensor<[4], bf16>
  func.return %whole : !prim.tensor<[4], bf16>
}
