// RUN: %opt --fuse --bufferize --assign-layouts | FileCheck %s

// Between convolutions the channels go last. The ports keep the layout that the caller expects.
// CHECK-LABEL: func.func @main(%arg0: memref<1x8x5x5xf32>, %arg1: memref<1x8x8x1x1xf32>, %arg2: memref<1x8x5x5xf32>)
// CHECK: "mem.alloc"() : () -> memref<1x8x5x5xf32, #mem.layout<{order = [0, 2, 3, 1]}>>
!x = tensor<1x8x5x5xf32>
!w = tensor<1x8x8x1x1xf32>
func.func @main(%x: !x, %w: !w) -> !x {
  %0 = "nn.conv"(%x, %w) {dilations = [1, 1], pads = [0, 0], strides = [1, 1]} : (!x, !w) -> !x
  %1 = "nn.conv"(%0, %w) {dilations = [1, 1], pads = [0, 0], strides = [1, 1]} : (!x, !w) -> !x
  return %1 : !x
}

// -----

// A writer with no wish of its own suits its reader.
// CHECK-LABEL: func.func @main
// CHECK: "mem.alloc"() : () -> memref<1x8x6xf32, #mem.layout<{order = [0, 2, 1]}>>
!x = tensor<1x8x6xf32>
func.func @main(%x: !x) -> !x {
  %0 = "nn.softmax"(%x) {axis = 2, log = 0} : (!x) -> !x
  %1 = "nn.pool"(%0) {dilations = [1], kernel = [3], kind = "max", pads = [1], strides = [1]} : (!x) -> !x
  return %1 : !x
}

// -----

// Products read and write rows, so row-major order stays.
// CHECK-LABEL: func.func @main
// CHECK: "mem.alloc"() : () -> memref<8x8xf32>
!t = tensor<8x8xf32>
func.func @main(%x: !t) -> !t {
  %0 = "nn.matmul"(%x, %x) : (!t, !t) -> !t
  %1 = "nn.matmul"(%0, %x) : (!t, !t) -> !t
  return %1 : !t
}
