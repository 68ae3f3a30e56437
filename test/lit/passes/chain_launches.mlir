// RUN: %opt --fuse --bufferize --configure --build-kernels --chain-launches | FileCheck %s

// Three short launches of two kernels become one chain, and the kernels one family.
// CHECK: gpu.module @family_0
// CHECK: func.func @member0(
// CHECK-NOT: gpu.block_id
// CHECK-NOT: ocl.load
// CHECK: ocl.await_stage
// CHECK-NEXT: ocl.awaited
// CHECK: func.func @member1(
// CHECK: gpu.func @chain{{.*}}ocl.members = {kernels = ["kernel_0", "kernel_1"], row = 5
// CHECK: scf.index_switch
// CHECK: ocl.enter_stage
// CHECK-NEXT: call @member0
// CHECK: ocl.leave_stage
// CHECK: gpu.launch_func @kernel_0{{.*}}texelc.chain = 0
// CHECK: gpu.launch_func @kernel_0{{.*}}texelc.chain = 0
// CHECK: gpu.launch_func @kernel_1{{.*}}texelc.chain = 0
!t = tensor<8x8xf32>
module attributes {texelc.target = {name = "gpu", kind = "desktop", compute_units = 48, features = ["ptx_chains"]}} {
  func.func @main(%x: !t) -> !t {
    %a = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
    %b = "nn.softmax"(%a) {axis = 1, log = 0} : (!t) -> !t
    %c = "nn.softmax"(%b) {axis = 0, log = 0} : (!t) -> !t
    return %c : !t
  }
}

// -----

// Each of these fills the device many times over, and every wave would wait for the counter.
// CHECK-LABEL: name = "crowded"
// CHECK-NOT: texelc.chain
!t = tensor<65536x256xf32>
module attributes {texelc.target = {name = "crowded", kind = "desktop", compute_units = 4, features = ["ptx_chains"]}} {
  func.func @main(%x: !t) -> !t {
    // expected-remark @below {{it joins no chain: that would gain no time}}
    %a = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
    %b = "nn.softmax"(%a) {axis = 1, log = 0} : (!t) -> !t
    return %b : !t
  }
}

// -----

// Uploads come between the launches.
// CHECK-LABEL: weight_budget
// CHECK-NOT: texelc.chain
!t = tensor<8x8xf32>
module attributes {
  texelc.options = {weight_budget = 1024}, texelc.target = {name = "gpu", kind = "desktop", features = ["ptx_chains"]}
} {
  func.func @main(%x: !t) -> !t {
    // expected-remark @below {{no launches are chained: with a weight_budget}}
    %a = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
    %b = "nn.softmax"(%a) {axis = 1, log = 0} : (!t) -> !t
    return %b : !t
  }
}

// -----

// OpenCL itself promises nothing about the order of work-groups, so chains need the feature.
// CHECK-LABEL: texelc.target = "desktop-gpu"
// CHECK-NOT: texelc.chain
!t = tensor<8x8xf32>
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%x: !t) -> !t {
    %a = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
    %b = "nn.softmax"(%a) {axis = 1, log = 0} : (!t) -> !t
    return %b : !t
  }
}
