// RUN: %opt --fuse --bufferize --assign-precision | FileCheck %s

// Weights and temporaries are halved, but for the ports and the nodes that the user keeps.
// CHECK-LABEL: func.func @main(%arg0: memref<4x4xf32>, %arg1: memref<4x4xf32>)
// CHECK: "mem.pack"{{.*}} -> memref<4x4xf16>
// CHECK: "mem.alloc"{{.*}} -> memref<4x4xf16>
// CHECK: "mem.pack"{{.*}} -> memref<4x4xf32>
// CHECK: "mem.alloc"{{.*}} -> memref<4x4xf32>
// CHECK: "mem.pack"{{.*}} -> memref<4x4xf16>
!t = tensor<4x4xf32>
module attributes {texelc.options = {precision = "fp16", keep_fp32 = ["kept"]}} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
    %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
    %1 = "nn.matmul"(%0, %w) : (!t, !t) -> !t loc("kept")
    %2 = "nn.matmul"(%1, %w) : (!t, !t) -> !t
    return %2 : !t
  }
}

// -----

// What may pass 65504 stays in fp32.
// CHECK-LABEL: func.func @main
// CHECK-NOT: xf16
// CHECK: return
!t = tensor<1x4x4xf32>
module attributes {texelc.options = {precision = "fp16"}} {
  func.func @main(%x: !t) -> !t {
    %w = "nn.weight"() {bound = 1.0e5, key = "w"} : () -> !t
    // expected-remark @below {{the result stays in fp32}}
    %0 = "nn.pool"(%x) {dilations = [1], kernel = [3], kind = "sum", pads = [1], strides = [1]} : (!t) -> !t
    // expected-remark @below {{a constant stays in fp32}}
    %1 = "nn.matmul"(%0, %w) : (!t, !t) -> !t
    return %1 : !t
  }
}

// -----

// By default nothing is halved.
// CHECK-LABEL: func.func @main
// CHECK-NOT: xf16
!t = tensor<4x4xf32>
func.func @main(%x: !t) -> !t {
  %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
  %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  %1 = "nn.matmul"(%0, %w) : (!t, !t) -> !t
  return %1 : !t
}
