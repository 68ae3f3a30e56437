// RUN: %opt --fuse --bufferize --configure --build-kernels | FileCheck %s

// The two equal softmaxes share a kernel. The one along the other axis has its own.
// CHECK: module attributes {gpu.container_module}
// CHECK-NEXT: gpu.module @kernel_0
// CHECK-NEXT: gpu.func @softmax({{.*}}) kernel
// CHECK: math.exp
// CHECK: ocl.store
// CHECK: gpu.module @kernel_1
// CHECK-NOT: gpu.module
// CHECK-NOT: func.func private
// CHECK: func.func @main
// CHECK: gpu.launch_func @kernel_0::@softmax {{.*}} args(%arg0 : memref<8x8xf32>, %[[A:[0-9]+]] :
// CHECK: gpu.launch_func @kernel_0::@softmax {{.*}} args(%[[A]] : memref<8x8xf32>, %[[B:[0-9]+]] :
// CHECK: gpu.launch_func @kernel_1::@softmax {{.*}} args(%[[B]] : memref<8x8xf32>, %arg1 :
!t = tensor<8x8xf32>
func.func @main(%x: !t) -> !t {
  %a = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
  %b = "nn.softmax"(%a) {axis = 1, log = 0} : (!t) -> !t
  %c = "nn.softmax"(%b) {axis = 0, log = 0} : (!t) -> !t
  return %c : !t
}

// -----

// A desktop GPU stages a large product in local memory.
// CHECK-LABEL: texelc.target = "desktop-gpu"
// CHECK: memref.alloca() {{.*}}workgroup
// CHECK: gpu.barrier
// CHECK: gpu.launch_func {{.*}}texelc.flops = 33554432
!t = tensor<256x256xf32>
module attributes {texelc.target = "desktop-gpu"} {
  func.func @main(%a: !t, %b: !t) -> !t {
    %0 = "nn.matmul"(%a, %b) : (!t, !t) -> !t
    return %0 : !t
  }
}

// -----

// A Mali, whose local memory is no faster than the rest, does not.
// CHECK-LABEL: texelc.target = "mali-g610"
// CHECK-NOT: gpu.barrier
// CHECK: gpu.launch_func
!t = tensor<256x256xf32>
module attributes {texelc.target = "mali-g610"} {
  func.func @main(%a: !t, %b: !t) -> !t {
    %0 = "nn.matmul"(%a, %b) : (!t, !t) -> !t
    return %0 : !t
  }
}
