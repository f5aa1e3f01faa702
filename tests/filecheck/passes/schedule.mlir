// PIPELINE: decompose,fuse,outline,schedule

// The length is not known, so the host chooses between two kernels.
// CHECK: prim.kernel @{{.*}}strategy="split"
// CHECK: prim.kernel @{{.*}}strategy="block", tile=[1, 1024]
// CHECK: host.when(le(s0, 1024))
// CHECK: host.when(gt(s0, 1024))
host.symbol(s0, hint=1000)
func.func @main(%x: !prim.tensor<[s0], f32>) -> !prim.tensor<[s0], f32> {
  %sums = aten.call @aten.cumsum.default(%x, 0) : !prim.tensor<[s0], f32>
  func.return %sums : !prim.tensor<[s0], f32>
}
