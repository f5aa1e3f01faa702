// PIPELINE:
// ERROR: <text>:4:3: scalar.add: tensor operands must have the result's shape
func.func @main(%x: !prim.tensor<[4, 3], f32>, %y: !prim.tensor<[3], f32>) {
  %0 = scalar.add(%x, %y) : !prim.tensor<[4, 3], f32>
  func.return
}
// -----
// ERROR: does not take bf16; cast it first
func.func @main(%x: !prim.tensor<[3], bf16>) {
  %0 = scalar.exp(%x) : !prim.tensor<[3], bf16>
  func.return
}
// -----
// ERROR: 300 is not a constant of type i8
func.func @main() {
  %0 = scalar.constant(300) : i8
  func.return
}
// -----
// ERROR: SSA value used before assignment
func.func @main() {
  %0 = scalar.neg(%1) : f32
  %1 = scalar.constant(1.0) : f32
  func.return
}
// -----
// ERROR: prim.view has no setting 'indices'
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = prim.view(%x, indices=[d0, d1]) : !prim.tensor<[4, 3], f32>
  func.return
}
// -----
// ERROR: the setting 'index' is missing
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = prim.view(%x) : !prim.tensor<[4, 3], f32>
  func.return
}
// -----
// ERROR: needs one index for each dimension of the source
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = prim.view(%x, index=[d0]) : !prim.tensor<[4, 3], f32>
  func.return
}
// -----
// ERROR: the index uses d2, which does not exist here
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = prim.view(%x, index=[d0, d2]) : !prim.tensor<[4, 3], f32>
  func.return
}
// -----
// ERROR: no host.symbol declares the size s0
func.func @main(%x: !prim.tensor<[s0], f32>) {
  %0 = scalar.neg(%x) : !prim.tensor<[s0], f32>
  func.return
}
// -----
// ERROR: names a dimension that is not there
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = prim.scan(%x, dim=2) : !prim.tensor<[4, 3], f32> (%a: f32, %b: f32) {
    scalar.yield(%b)
  }
  func.return
}
// -----
// ERROR: must take two scalars for each value
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = prim.scan(%x, dim=1) : !prim.tensor<[4, 3], f32> (%a: f32) {
    scalar.yield(%a)
  }
  func.return
}
// -----
// ERROR: there is no kernel @missing
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  host.launch @missing(%x, outputs=1)
  func.return
}
// -----
// ERROR: the value must have the buffer's dtype
func.func @main(%p: !kernel.buffer<f32>, %at: i32) {
  %0 = kernel.load(%p, %at) : i32
  func.return
}
// -----
// ERROR: the callee is named like
func.func @main(%x: !prim.tensor<[4, 3], f32>) {
  %0 = aten.call @relu(%x) : !prim.tensor<[4, 3], f32>
  func.return
}
// -----
// ERROR: reads IR format 1
builtin.module attributes {stepwell.format = 99 : i32} {
}
