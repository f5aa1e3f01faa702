// PIPELINE:

// Constants keep every digit, and their sign.
// CHECK: scalar.constant(0.123456789) : f32
// CHECK: scalar.constant(1.0000000000000002) : f64
// CHECK: scalar.constant(1.0e-30) : f32
// CHECK: scalar.constant(-inf) : f32
// CHECK: scalar.constant(nan) : f32
// CHECK: scalar.constant(-0.0) : f32
// CHECK: scalar.constant(-9223372036854775808) : i64
// CHECK: scalar.constant(true) : i1
func.func @main() {
  %0 = scalar.constant(0.123456789) : f32
  %1 = scalar.constant(1.0000000000000002) : f64
  %2 = scalar.constant(1.0e-30) : f32
  %3 = scalar.constant(-inf) : f32
  %4 = scalar.constant(nan) : f32
  %5 = scalar.constant(-0.0) : f32
  %6 = scalar.constant(-9223372036854775808) : i64
  %7 = scalar.constant(true) : i1
  func.return
}
// -----
// Calls read as Python wrote them. Sizes are expressions, and strides show only when they are not contiguous.
// CHECK: host.symbol(s0, low=2, multiple_of=8, hint=64)
// CHECK: host.guard(le(s0, 4096), message="trop \C3\A9tendu")
// CHECK: aten.call @aten.cat.default([%x, %x], -1) : !prim.tensor<[3, 2 * s0], bf16> loc("mod\C3\A8le.py":7:0)
// CHECK: aten.call @aten.t.default(%x) : !prim.tensor<[s0, 3], bf16, strides=[1, s0]>
// CHECK: aten.call @aten.zeros.default([floordiv(s0, 2) - 1], dtype=i64, device=device)
host.symbol(s0, low=2, multiple_of=8, hint=64)
func.func @main(%x: !prim.tensor<[3, s0], bf16, strides=[s0, 1]>) {
  host.guard(le(s0, 4096), message="trop étendu")
  %0 = aten.call @aten.cat.default([%x, %x], -1) : !prim.tensor<[3, s0 + s0], bf16> loc("modèle.py":7:0)
  %1 = aten.call @aten.t.default(%x) : !prim.tensor<[s0, 3], bf16, strides=[1, s0]>
  %2 = aten.call @aten.zeros.default([floordiv(s0, 2) - 1], dtype=i64, device=device) : !prim.tensor<[floordiv(s0, 2) - 1], i64>
  func.return
}
// -----
// CHECK: prim.gather(%table, %rows, index=[g0, d1]) : !prim.tensor<[2, 4], f32>
// CHECK: prim.pad(%picked, %table, index=[d0 - 1, d1])
// CHECK: prim.scan(%padded, dim=0, reverse=true) : !prim.tensor<[5, 4], f32> (%a: f32, %b: f32) {
// CHECK-NEXT: scalar.max(%a, %b) : f32
func.func @main(%table: !prim.tensor<[5, 4], f32>, %rows: !prim.tensor<[2, 4], i64>) -> !prim.tensor<[5, 4], f32> {
  %picked = prim.gather(%table, %rows, index=[g0, d1]) : !prim.tensor<[2, 4], f32>
  %padded = prim.pad(%picked, %table, index=[d0 - 1, d1]) : !prim.tensor<[5, 4], f32>
  %peak = prim.scan(%padded, dim=0, reverse=true) : !prim.tensor<[5, 4], f32> (%a: f32, %b: f32) {
    %larger = scalar.max(%a, %b) : f32
    scalar.yield(%larger)
  }
  func.return %peak : !prim.tensor<[5, 4], f32>
}
// -----
// CHECK: kernel.func @copy(strategy="flat", warps=1) (%from: !kernel.buffer<i8>, %to: !kernel.buffer<i8>) {
// CHECK: kernel.store(%to, %lanes, %values)
// CHECK: host.launch @copy(%x, %y, outputs=1, grid=1)
kernel.func @copy(strategy="flat", warps=1) (%from: !kernel.buffer<i8>, %to: !kernel.buffer<i8>) {
  %lanes = kernel.range() : !kernel.tile<[32], i32>
  %values = kernel.load(%from, %lanes) : !kernel.tile<[32], i8>
  kernel.store(%to, %lanes, %values)
}
func.func @main(%x: !prim.tensor<[32], i8>) -> !prim.tensor<[32], i8> {
  %y = host.alloc() : !prim.tensor<[32], i8>
  host.launch @copy(%x, %y, outputs=1, grid=1)
  func.return %y : !prim.tensor<[32], i8>
}
