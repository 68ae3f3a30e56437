// RUN: %opt

// expected-error @below {{is neither a profile file nor one of}}
module attributes {texelc.target = "banana"} {}

// -----

// expected-error @below {{alignment must be a power of two}}
module attributes {texelc.target = {name = "a", kind = "cpu", alignment = 3}} {}

// -----

// expected-error @below {{choose from fp32, fp16}}
module attributes {texelc.options = {precision = "fp8"}} {}

// -----

// expected-error @below {{lacks the field 'signature'}}
module attributes {texelc.interface = {}} {}

// -----

// expected-error @below {{texelc.records must have positive sizes}}
module attributes {texelc.records = [{family = "map", sizes = [0], config = {schedule = "map"}}]} {}

// -----

// expected-error @below {{texelc.regions must not be negative}}
module attributes {texelc.regions = -1} {}

// -----

// expected-error @below {{texelc.banana is no attribute of texelc}}
module attributes {texelc.banana} {}

// -----

// expected-error @below {{texelc.cascade belongs on 'func.call'}}
module attributes {texelc.cascade = 0} {}

// -----

// expected-error @below {{lacks the field 'dtype'}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.inputs = [{name = "x"}]} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{texelc.outputs must be a list}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.outputs = "y"} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{must be true or false}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.region = "a"} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{must name a schedule}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.config = {vector = 4}} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{names the argument 2, which is no memref}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.constants = [2]} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{texelc.stripe must be an object}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.stripe = "banana"} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{does not fit a result of shape [4]}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.stripe = {axis = 1, rows = 2}} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{needs the index arguments}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.stripe = {axis = 0, rows = 2}} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

// expected-error @below {{must tie results to inputs}}
func.func @f(%x: memref<4xf32>, %y: memref<4xf32>) attributes {texelc.tied = [{result = 0, input = 1}]} {
  %t = "mem.read"(%x) : (memref<4xf32>) -> tensor<4xf32>
  "mem.write"(%t, %y) : (tensor<4xf32>, memref<4xf32>) -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{must not be negative}}
  call @f() {texelc.region = -1} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{texelc.cascade must be an integer}}
  call @f() {texelc.cascade = 1.5} : () -> ()
  return
}

// -----

func.func @f(%x: tensor<f32>) {
  // expected-error @below {{texelc.recompute must be true or false}}
  %y = linalg.generic {indexing_maps = [affine_map<() -> ()>], iterator_types = []} outs(%x : tensor<f32>) attrs = {texelc.recompute = 3} {
  ^bb0(%e: f32):
    linalg.yield %e : f32
  } -> tensor<f32>
  return
}

// -----

gpu.module @m {
  // expected-error @below {{must give registers and two times}}
  gpu.func @k() kernel attributes {texelc.estimate = {registers = 8, pace = [1]}} { gpu.return }
}

// -----

gpu.module @m {
  // expected-error @below {{must be true or false}}
  gpu.func @k() kernel attributes {ocl.aliased = 1} { gpu.return }
}

// -----

gpu.module @m {
  // expected-error @below {{must not be negative}}
  gpu.func @k() kernel attributes {ocl.max_registers = -8} { gpu.return }
}

// -----

gpu.module @m {
  // expected-error @below {{lacks the field 'kernels'}}
  gpu.func @k() kernel attributes {ocl.members = {row = 4}} { gpu.return }
}

// -----

gpu.module @m {
  // expected-error @below {{must be true or false}}
  gpu.func @k() kernel attributes {ocl.offsets = "yes"} { gpu.return }
}

// -----

gpu.module @m {
  // expected-error @below {{must be an integer}}
  gpu.func @k() kernel attributes {ocl.vector = "wide"} { gpu.return }
}

// -----

module attributes {gpu.container_module} {
  gpu.module @m { gpu.func @k() kernel { gpu.return } }
  func.func @f(%n: index) {
    // expected-error @below {{must not be negative}}
    gpu.launch_func @m::@k blocks in (%n, %n, %n) threads in (%n, %n, %n) {texelc.chain = -1}
    return
  }
}

// -----

module attributes {gpu.container_module} {
  gpu.module @m { gpu.func @k() kernel { gpu.return } }
  func.func @f(%n: index) {
    // expected-error @below {{must be a string}}
    gpu.launch_func @m::@k blocks in (%n, %n, %n) threads in (%n, %n, %n) {texelc.family = 0}
    return
  }
}

// -----

module attributes {gpu.container_module} {
  gpu.module @m { gpu.func @k() kernel { gpu.return } }
  func.func @f(%n: index) {
    // expected-error @below {{must be}}
    gpu.launch_func @m::@k blocks in (%n, %n, %n) threads in (%n, %n, %n) {texelc.joins_wave = "yes"}
    return
  }
}

// -----

module attributes {gpu.container_module} {
  gpu.module @m { gpu.func @k() kernel { gpu.return } }
  func.func @f(%n: index) {
    // expected-error @below {{must be an integer}}
    gpu.launch_func @m::@k blocks in (%n, %n, %n) threads in (%n, %n, %n) {texelc.flops = 0.5}
    return
  }
}

// -----

module attributes {gpu.container_module} {
  gpu.module @m { gpu.func @k() kernel { gpu.return } }
  func.func @f(%n: index) {
    // expected-error @below {{must not be negative}}
    gpu.launch_func @m::@k blocks in (%n, %n, %n) threads in (%n, %n, %n) {texelc.traffic = -4}
    return
  }
}

// -----

func.func @f(%n: index) {
  // expected-error @below {{ocl.unroll must not be negative}}
  scf.for %i = %n to %n step %n {
  } {ocl.unroll = -1}
  return
}

// -----

// expected-error @below {{has the type tensor<?xf32>, but every dimension needs a size}}
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}

// -----

// expected-error @below {{texelc.generality}}
module attributes {texelc.generality = "banana"} {
}

// -----

func.func @f() {
  %arena = "mem.arena"() : () -> memref<64xi8>
  // expected-error @below {{must not be negative}}
  %0 = "mem.view"(%arena) {texelc.room = -4, offset = 0, pitch = 0} : (memref<64xi8>) -> memref<4xf32>
  return
}

// -----

// expected-error @below {{texelc.guarded belongs on 'nn.attention'}}
module attributes {texelc.guarded = true} {
}

// -----

// expected-error @below {{texelc.masked belongs on 'nn.attention'}}
module attributes {texelc.masked = true} {
}

// -----

// expected-error @below {{texelc.cap belongs on 'nn.attention'}}
module attributes {texelc.cap = 1.0} {
}

// -----

// expected-error @below {{texelc.packed belongs on 'linalg.generic'}}
module attributes {texelc.packed = 16} {
}

// -----

// expected-error @below {{texelc.stored belongs on 'linalg.generic'}}
module attributes {texelc.stored = true} {
}

// -----

// expected-error @below {{texelc.not_finite belongs on 'nn.weight'}}
module attributes {texelc.not_finite = true} {
}

// -----

// expected-error @below {{lacks the field 'output'}}
func.func @f() attributes {texelc.state = [{input = "past"}]} {
  return
}

// -----

// expected-error @below {{texelc.without}}
module attributes {texelc.without = ["bananas"]} {
}

// -----

// expected-error @below {{must not be negative}}
module attributes {texelc.affordable = -1} {
}

// -----

// expected-error @below {{texelc.bytes belongs on 'nn.conv'}}
module attributes {texelc.bytes = true} {
}

// -----

// expected-error @below {{ocl.bordered belongs on 'ocl.read_image'}}
module attributes {ocl.bordered = true} {
}

// -----

// expected-error @below {{ocl.half belongs on 'gpu.func'}}
module attributes {ocl.half = true} {
}

// -----

// expected-error @below {{ocl.hidden_counts belongs on 'gpu.func'}}
module attributes {ocl.hidden_counts = true} {
}

// -----

// expected-error @below {{must be one of}}
module attributes {texelc.checks = [{kind = "whim", node = "a"}]} {}

// -----

// expected-error @below {{texelc.limit must not be negative}}
func.func private @f() attributes {texelc.limit = -1.0} { return }

// -----

// expected-error @below {{texelc.wide_operands belongs on 'func.func'}}
module attributes {texelc.wide_operands = true} {}

// -----

// expected-error @below {{texelc.fits_half belongs on 'func.func'}}
module attributes {texelc.fits_half = true} {}

// -----

// expected-error @below {{ocl.exact belongs on 'arith.mulf'}}
module attributes {ocl.exact = true} {}

// -----

gpu.module @m {
  // expected-error @below {{lacks the field 'items'}}
  gpu.func @k() kernel attributes {texelc.alternatives = [{kernel = "n", groups = 1}]} { gpu.return }
}

// -----

// expected-error @below {{ocl.any_group belongs on 'gpu.func'}}
module attributes {ocl.any_group = true} {
}

// -----

// expected-error @below {{lacks the field 'ragged'}}
func.func @main() attributes {texelc.batch = {common = [], rows = []}} {
  return
}

// -----

// expected-error @below {{texelc.rounds_input belongs on 'nn.dequantize'}}
module attributes {texelc.rounds_input = true} {
}

// -----

// expected-error @below {{texelc.slot_limits is invalid}}
module attributes {texelc.slot_limits = 3} {}

// -----

// expected-error @below {{texelc.pinned is invalid}}
module attributes {texelc.pinned = 3} {}

// -----

// expected-error @below {{texelc.leaf is invalid}}
module attributes {texelc.leaf = 3} {}

// -----

// expected-error @below {{texelc.tier belongs on 'scf.if'}}
module attributes {texelc.tier = true} {}

// -----

func.func @main() {
  // expected-error @below {{texelc.slots must give each result a slot}}
  %0 = "host.draw"() {texelc.slots = []} : () -> tensor<2xi32>
  return
}
