// RUN: %opt --fuse --bufferize --assign-layouts --assign-precision --fit-custom-ops | FileCheck %s

// Under fp16 the temporary stays in f32, in the order that the kernel wants. The output is the caller's, so it is copied.
// CHECK-LABEL: func.func @main
// CHECK: %[[T:.*]] = "mem.alloc"{{.*}} -> memref<1x2x3xf32, #mem.layout<{order = [0, 2, 1]}>>
// CHECK: call @dispatch_0(%arg0, %[[T]])
// CHECK: %[[U:.*]] = "mem.alloc"{{.*}} -> memref<1x2x3xf32, #mem.layout<{order = [0, 2, 1]}>>
// CHECK: call @dispatch_1(%[[T]], %[[U]])
// CHECK: call @dispatch_1_copy{{.*}}(%[[U]], %arg1)
!t = tensor<1x2x3xf32>
module attributes {texelc.options = {precision = "fp16"}} {
  func.func @main(%x: !t) -> !t {
    %0 = "nn.softmax"(%x) {axis = 2, log = false} : (!t) -> !t
    // expected-remark @below {{an extra launch copies y}}
    %1 = "nn.custom"() ({ "nn.operand"(%0) : (!t) -> () }) {definition = {
      label = "A", kernel = "a", global_size = [6], source = "kernel void a(global float *x, global float *y) {}",
      inputs = [{name = "x", shape = [1, 2, 3], layouts = ["channels-last"]}],
      outputs = [{name = "y", shape = [1, 2, 3], layouts = ["channels-last"]}]}} : () -> !t
    return %1 : !t
  }
}
