builtin.module attributes {stepwell.format = 1 : i32} {
  host.signature(inputs=((#0, #1), {}),
                 outputs={"sums": #0, "product": #1},
                 fixed_layout=[0])
  host.symbol(s0, low=4, high=64, hint=5)
  kernel.func @reduce_result_loop(strategy="loop", warps=16) (%x_ptr: !kernel.buffer<f32>, %mul_out_ptr: !kernel.buffer<f32>, %amax_out_ptr: !kernel.buffer<f32>, %result_out_ptr: !kernel.buffer<f32>, %s0: i64) {
    %block = kernel.program_id() : i32
    %0 = scalar.constant(4) : i32
    %origin = scalar.mul(%block, %0) : i32
    %lanes = kernel.range() : !kernel.tile<[4, 1], i32>
    %row = scalar.add(%origin, %lanes) : !kernel.tile<[4, 1], i32>
    %1 = scalar.cast(%s0) : i32
    %lanes_1 = kernel.range() : !kernel.tile<[1, 2048], i32>
    %2 = scalar.constant(3) : i32 loc("model.py":3:0)
    %3 = scalar.constant(0) : i32 loc("model.py":3:0)
    %4 = scalar.sub(%2, %origin) : i32 loc("model.py":3:0)
    %mask = scalar.lt(%lanes, %4) : !kernel.tile<[4, 1], i1> loc("model.py":3:0)
    %5 = scalar.constant(2.0) : f32 loc("model.py":3:0)
    %6 = scalar.constant(2047) : i64 loc("model.py":4:0)
    %7 = scalar.cast(%1) : i64 loc("model.py":4:0)
    %8 = scalar.constant(-inf) : f32 loc("model.py":4:0)
    %9 = kernel.broadcast(%8) : !kernel.tile<[4, 2048], f32> loc("model.py":4:0)
    %10 = scalar.constant(2048) : i32 loc("model.py":5:0)
    %11 = scf.for %start = %3 to %1 step %10 iter_args(%carried = %9) -> (!kernel.tile<[4, 2048], f32>) : i32 {
      %index = scalar.add(%start, %lanes_1) : !kernel.tile<[1, 2048], i32>
      %12 = scalar.mul(%index, %2) : !kernel.tile<[1, 2048], i32> loc("model.py":3:0)
      %offset = scalar.add(%row, %12) : !kernel.tile<[4, 2048], i32> loc("model.py":3:0)
      %13 = scalar.sub(%1, %start) : i32 loc("model.py":3:0)
      %mask_1 = scalar.lt(%lanes_1, %13) : !kernel.tile<[1, 2048], i1> loc("model.py":3:0)
      %mask_2 = scalar.and(%mask, %mask_1) : !kernel.tile<[4, 2048], i1> loc("model.py":3:0)
      %x = kernel.load(%x_ptr, %offset, %mask_2) : !kernel.tile<[4, 2048], f32> loc("model.py":3:0)
      %mul = scalar.mul(%x, %5) : !kernel.tile<[4, 2048], f32> loc("model.py":3:0)
      %14 = scalar.cast(%start) : i64 loc("model.py":4:0)
      %15 = scalar.add(%6, %14) : i64 loc("model.py":4:0)
      %whole = scalar.lt(%15, %7) : i1 loc("model.py":4:0)
      %16 = scf.if %whole -> (!kernel.tile<[4, 2048], f32>) {
        scf.yield %mul : !kernel.tile<[4, 2048], f32>
      } else {
        %17 = scalar.constant(-inf) : f32 loc("model.py":4:0)
        %18 = scalar.select(%mask_1, %mul, %17) : !kernel.tile<[4, 2048], f32> loc("model.py":4:0)
        scf.yield %18 : !kernel.tile<[4, 2048], f32>
      }
      %19 = scalar.max(%carried, %16) : !kernel.tile<[4, 2048], f32> loc("model.py":4:0)
      kernel.store(%mul_out_ptr, %offset, %mul, %mask_2) loc("model.py":5:0)
      kernel.store(%result_out_ptr, %offset, %mul, %mask_2) loc("model.py":5:0)
      scf.yield %19 : !kernel.tile<[4, 2048], f32>
    }
    %amax = kernel.reduce(%11) : !kernel.tile<[4, 1], f32> (%left: f32, %right: f32) {
      %20 = scalar.max(%left, %right) : f32 loc("model.py":4:0)
      scalar.yield(%20) loc("model.py":4:0)
    } loc("model.py":4:0)
    kernel.store(%amax_out_ptr, %row, %amax, %mask) loc("model.py":4:0)
  } loc("model.py":4:0)
  kernel.func @reduce_result(strategy="block", warps=1) (%x_ptr: !kernel.buffer<f32>, %mul_out_ptr: !kernel.buffer<f32>, %amax_out_ptr: !kernel.buffer<f32>, %result_out_ptr: !kernel.buffer<f32>, %s0: i64) {
    %block = kernel.program_id() : i32
    %0 = scalar.constant(4) : i32
    %origin = scalar.mul(%block, %0) : i32
    %lanes = kernel.range() : !kernel.tile<[4, 1], i32>
    %row = scalar.add(%origin, %lanes) : !kernel.tile<[4, 1], i32>
    %lanes_1 = kernel.range() : !kernel.tile<[1, 8], i32>
    %1 = scalar.constant(3) : i32 loc("model.py":3:0)
    %2 = scalar.mul(%lanes_1, %1) : !kernel.tile<[1, 8], i32> loc("model.py":3:0)
    %offset = scalar.add(%row, %2) : !kernel.tile<[4, 8], i32> loc("model.py":3:0)
    %3 = scalar.sub(%1, %origin) : i32 loc("model.py":3:0)
    %mask = scalar.lt(%lanes, %3) : !kernel.tile<[4, 1], i1> loc("model.py":3:0)
    %4 = scalar.cast(%s0) : i32 loc("model.py":3:0)
    %mask_1 = scalar.lt(%lanes_1, %4) : !kernel.tile<[1, 8], i1> loc("model.py":3:0)
    %mask_2 = scalar.and(%mask, %mask_1) : !kernel.tile<[4, 8], i1> loc("model.py":3:0)
    %x = kernel.load(%x_ptr, %offset, %mask_2) : !kernel.tile<[4, 8], f32> loc("model.py":3:0)
    %5 = scalar.constant(2.0) : f32 loc("model.py":3:0)
    %mul = scalar.mul(%x, %5) : !kernel.tile<[4, 8], f32> loc("model.py":3:0)
    %6 = scalar.constant(-inf) : f32 loc("model.py":4:0)
    %7 = scalar.select(%mask_1, %mul, %6) : !kernel.tile<[4, 8], f32> loc("model.py":4:0)
    %amax = kernel.reduce(%7) : !kernel.tile<[4, 1], f32> (%left: f32, %right: f32) {
      %8 = scalar.max(%left, %right) : f32 loc("model.py":4:0)
      scalar.yield(%8) loc("model.py":4:0)
    } loc("model.py":4:0)
    kernel.store(%mul_out_ptr, %offset, %mul, %mask_2) loc("model.py":5:0)
    kernel.store(%amax_out_ptr, %row, %amax, %mask) loc("model.py":4:0)
    kernel.store(%result_out_ptr, %offset, %mul, %mask_2) loc("model.py":5:0)
  } loc("model.py":4:0)
  kernel.func @scatter_index_add(strategy="block", warps=1) (%mul_ptr: !kernel.buffer<f32>, %at_ptr: !kernel.buffer<i64>, %amax_ptr: !kernel.buffer<f32>, %input_ptr: !kernel.buffer<f32>, %index_add_out_ptr: !kernel.buffer<f32>, %fault_ptr: !kernel.buffer<i32>, %s0: i64) {
    %block = kernel.program_id() : i32
    %0 = scalar.constant(0) : i32
    %lanes = kernel.range() : !kernel.tile<[4], i32>
    %at = kernel.load(%at_ptr, %block) : i64 loc("model.py":4:0)
    %1 = scalar.constant(0) : i64 loc("model.py":4:0)
    %2 = scalar.lt(%at, %1) : i1 loc("model.py":4:0)
    %3 = scalar.cast(%s0) : i32 loc("model.py":4:0)
    %4 = scalar.cast(%3) : i64 loc("model.py":4:0)
    %5 = scalar.add(%at, %4) : i64 loc("model.py":4:0)
    %position = scalar.select(%2, %5, %at) : i64 loc("model.py":4:0)
    %6 = scalar.constant(3) : i32 loc("model.py":4:0)
    %mask = scalar.lt(%lanes, %6) : !kernel.tile<[4], i1> loc("model.py":4:0)
    %7 = scalar.ge(%position, %1) : i1 loc("model.py":4:0)
    %8 = scalar.lt(%position, %4) : i1 loc("model.py":4:0)
    %9 = scalar.and(%7, %8) : i1 loc("model.py":4:0)
    %10 = scalar.not(%9) : i1 loc("model.py":4:0)
    %11 = scalar.and(%mask, %10) : !kernel.tile<[4], i1> loc("model.py":4:0)
    %position_1 = scalar.cast(%position) : i32 loc("model.py":4:0)
    %valid = scalar.and(%mask, %9) : !kernel.tile<[4], i1> loc("model.py":4:0)
    %12 = scalar.mul(%position_1, %6) : i32 loc("model.py":4:0)
    %offset = scalar.add(%12, %lanes) : !kernel.tile<[4], i32> loc("model.py":4:0)
    %mask_1 = scalar.and(%mask, %valid) : !kernel.tile<[4], i1> loc("model.py":4:0)
    %mul = kernel.load(%mul_ptr, %offset, %mask_1) : !kernel.tile<[4], f32> loc("model.py":4:0)
    %cumsum = kernel.scan(%mul) : !kernel.tile<[4], f32> (%left: f32, %right: f32) {
      %13 = scalar.add(%left, %right) : f32 loc("model.py":4:0)
      scalar.yield(%13) loc("model.py":4:0)
    } loc("model.py":4:0)
    %amax = kernel.load(%amax_ptr, %lanes, %mask) : !kernel.tile<[4], f32> loc("model.py":4:0)
    %sub = scalar.sub(%cumsum, %amax) : !kernel.tile<[4], f32> loc("model.py":4:0)
    %inline_asm_elementwise = scalar.inline_asm(%at, asm="popc.b64 $0, $1;", constraints="=r,l") : i32 loc("model.py":2:0)
    %13 = scalar.ge(%inline_asm_elementwise, %0) : i1
    %14 = scalar.lt(%inline_asm_elementwise, %3) : i1
    %15 = scalar.and(%13, %14) : i1
    %16 = scalar.not(%15) : i1
    %17 = scalar.and(%mask, %16) : !kernel.tile<[4], i1>
    %18 = scalar.or(%11, %17) : !kernel.tile<[4], i1>
    %valid_1 = scalar.and(%mask, %15) : !kernel.tile<[4], i1>
    %19 = scalar.mul(%inline_asm_elementwise, %6) : i32 loc("model.py":5:0)
    %offset_1 = scalar.add(%19, %lanes) : !kernel.tile<[4], i32> loc("model.py":5:0)
    %20 = kernel.atomic(%index_add_out_ptr, %offset_1, %sub, %valid_1, combine="add") : !kernel.tile<[4], f32> loc("model.py":5:0)
    kernel.flag(%fault_ptr, %18) loc("model.py":5:0)
  } loc("model.py":4:0)
  func.func @main(%x: !prim.tensor<[s0, 3], f32>, %at: !prim.tensor<[4], i64>) -> (!prim.tensor<[s0, 3], f32>, !prim.tensor<[s0, s0], f32>) {
    %mul = host.alloc() : !prim.tensor<[s0, 3], f32> loc("model.py":4:0)
    %amax = host.alloc() : !prim.tensor<[3], f32> loc("model.py":4:0)
    %index_add = host.alloc() : !prim.tensor<[s0, 3], f32> loc("model.py":4:0)
    host.when(le(s0, 8)) () {
      host.launch @reduce_result(%x, %mul, %amax, %index_add, outputs=3, sizes=[s0], grid=1) loc("model.py":4:0)
    } loc("model.py":4:0)
    host.when(gt(s0, 8)) () {
      host.launch @reduce_result_loop(%x, %mul, %amax, %index_add, outputs=3, sizes=[s0], grid=1) loc("model.py":4:0)
    } loc("model.py":4:0)
    %fault = host.fault_flag(message="an index is out of range") : !prim.tensor<[1], i32> loc("model.py":4:0)
    host.launch @scatter_index_add(%mul, %at, %amax, %index_add, %index_add, %fault, outputs=2, sizes=[s0], grid=4) loc("model.py":4:0)
    host.free(%amax)
    %mul_1 = host.view(%mul) : !prim.tensor<[3, s0], f32, strides=[1, 3]> loc("model.py":5:0)
    %matmul = prim.call @aten.matmul.default(%mul, %mul_1, _library=true) : !prim.tensor<[s0, s0], f32> loc("model.py":5:0)
    host.free(%mul_1)
    host.write(%x, %mul) loc("model.py":5:0)
    host.free(%mul)
    func.return %index_add, %matmul : !prim.tensor<[s0, 3], f32>, !prim.tensor<[s0, s0], f32>
  }
}
