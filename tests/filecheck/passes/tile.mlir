// PIPELINE: tile,plan-memory

// A split scan takes a ticket, publishes its total, and only then waits. 16 tiles need a counter and 16 slots.
// CHECK: kernel.atomic(%workspace_ptr
// CHECK: kernel.load(%x_ptr
// CHECK: kernel.publish
// CHECK: kernel.lookback
// CHECK: kernel.store
// CHECK: %workspace = host.alloc(zeroed=true) : !prim.tensor<[18], i64>
// CHECK-NEXT: host.launch @sums(%x, %y, %workspace, outputs=2, grid=16)
// CHECK-NEXT: host.free(%workspace)
prim.kernel @sums(rows=1, length=4096, strategy="split", tile=[1, 256]) (%x: !prim.tensor<[4096], f32>) {
  %running = prim.scan(%x, dim=0, identity=[0.0], commutes=true) : !prim.tensor<[4096], f32> (%a: f32, %b: f32) {
    %sum = scalar.add(%a, %b) : f32
    scalar.yield(%sum)
  }
  %stored = prim.materialize(%running) : !prim.tensor<[4096], f32>
  prim.yield(%stored)
}
func.func @main(%x: !prim.tensor<[4096], f32>) -> !prim.tensor<[4096], f32> {
  %y = host.alloc() : !prim.tensor<[4096], f32>
  host.launch @sums(%x, %y, outputs=1)
  func.return %y : !prim.tensor<[4096], f32>
}
// -----
// Offsets have 64 bits only where 32 are not enough.
// CHECK: %index = scalar.add({{.*}}) : !kernel.tile<[8192], i64>
prim.kernel @sums(rows=1, length=4294967296, strategy="split", tile=[1, 8192]) (%x: !prim.tensor<[4294967296], f32>) {
  %running = prim.scan(%x, dim=0, identity=[0.0], commutes=true) : !prim.tensor<[4294967296], f32> (%a: f32, %b: f32) {
    %sum = scalar.add(%a, %b) : f32
    scalar.yield(%sum)
  }
  %stored = prim.materialize(%running) : !prim.tensor<[4294967296], f32>
  prim.yield(%stored)
}
func.func @main(%x: !prim.tensor<[4294967296], f32>) -> !prim.tensor<[4294967296], f32> {
  %y = host.alloc() : !prim.tensor<[4294967296], f32>
  host.launch @sums(%x, %y, outputs=1)
  func.return %y : !prim.tensor<[4294967296], f32>
}
// -----
// ERROR: the rows of @sums do not fit in its tile
prim.kernel @sums(rows=1, length=4096, strategy="block", tile=[1, 256]) (%x: !prim.tensor<[4096], f32>) {
  %running = prim.scan(%x, dim=0, identity=[0.0], commutes=true) : !prim.tensor<[4096], f32> (%a: f32, %b: f32) {
    %sum = scalar.add(%a, %b) : f32
    scalar.yield(%sum)
  }
  %stored = prim.materialize(%running) : !prim.tensor<[4096], f32>
  prim.yield(%stored)
}
func.func @main(%x: !prim.tensor<[4096], f32>) -> !prim.tensor<[4096], f32> {
  %y = host.alloc() : !prim.tensor<[4096], f32>
  host.launch @sums(%x, %y, outputs=1)
  func.return %y : !prim.tensor<[4096], f32>
}
// -----
// Where that cannot be known yet, it is checked at run time.
// CHECK: host.guard(le(s0, 256)
host.symbol(s0, hint=100)
prim.kernel @sums(rows=1, length=s0, strategy="block", tile=[1, 256]) (%x: !prim.tensor<[s0], f32>) {
  %running = prim.scan(%x, dim=0, identity=[0.0], commutes=true) : !prim.tensor<[s0], f32> (%a: f32, %b: f32) {
    %sum = scalar.add(%a, %b) : f32
    scalar.yield(%sum)
  }
  %stored = prim.materialize(%running) : !prim.tensor<[s0], f32>
  prim.yield(%stored)
}
func.func @main(%x: !prim.tensor<[s0], f32>) -> !prim.tensor<[s0], f32> {
  %y = host.alloc() : !prim.tensor<[s0], f32>
  host.launch @sums(%x, %y, outputs=1)
  func.return %y : !prim.tensor<[s0], f32>
}
