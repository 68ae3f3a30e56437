// RUN: %opt --fuse --bufferize | FileCheck %s

// CHECK-LABEL: func.func private @dispatch_0(%arg0: memref<4x4xf32>, %arg1: memref<4x4xf32>, %arg2: memref<4x4xf32>) {
// CHECK-NEXT: %[[X:.*]] = "mem.read"(%arg0)
// CHECK-NEXT: %[[W:.*]] = "mem.read"(%arg1)
// CHECK-NEXT: %[[Y:.*]] = "nn.matmul"(%[[X]], %[[W]])
// CHECK-NEXT: "mem.write"(%[[Y]], %arg2)

// Each reader packs the weight for itself. The output is the caller's memory, and is not allocated.
// CHECK: func.func @main(%arg0: memref<4x4xf32>, %arg1: memref<4x4xf32>) attributes
// CHECK-NEXT: %[[WEIGHT:.*]] = "nn.weight"
// CHECK-NEXT: %[[FIRST:.*]] = "mem.pack"(%[[WEIGHT]])
// CHECK-NEXT: %[[BETWEEN:.*]] = "mem.alloc"
// CHECK-NEXT: call @dispatch_0(%arg0, %[[FIRST]], %[[BETWEEN]])
// CHECK-NEXT: %[[SECOND:.*]] = "mem.pack"(%[[WEIGHT]])
// CHECK-NEXT: call @dispatch_1(%[[BETWEEN]], %[[SECOND]], %arg1)
// CHECK-NEXT: return
!t = tensor<4x4xf32>
func.func @main(%x: !t) -> !t {
  %w = "nn.weight"() {bound = 1.0, key = "w"} : () -> !t
  %0 = "nn.matmul"(%x, %w) : (!t, !t) -> !t
  %1 = "nn.matmul"(%0, %w) : (!t, !t) -> !t
  return %1 : !t
}

// -----

// A port's strides are in bytes, and a layout's in elements. An image of NCHW is W wide.
// CHECK: func.func @main(
// CHECK-SAME: memref<1x6x2x3xf32, #mem.layout<{offset = 2 : i64, strides = [48, 8, 4, 1]}>>
// CHECK-SAME: memref<1x6x2x3xf16, #mem.layout<{axis = 1 : i64, block = 4 : i64, space = "texture", width = 3 : i64}>>
!t = tensor<1x6x2x3xf32>
func.func @main(%x: !t) -> !t attributes {
  texelc.inputs = [{name = "x", dtype = "float32", strided = {strides = [192, 32, 16, 4], offset = 8}}],
  texelc.outputs = [{name = "y", dtype = "float32", texture = {dtype = "float16"}}]
} {
  %0 = "nn.softmax"(%x) {axis = 1, log = 0} : (!t) -> !t
  return %0 : !t
}
