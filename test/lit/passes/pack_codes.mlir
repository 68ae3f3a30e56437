// RUN: %opt --fuse --bufferize --pack-codes | FileCheck %s

// A run is 128 bits of one output's sum. A weight of floats stays as it is.
// CHECK-LABEL: func.func @main
// CHECK: "mem.pack"{{.*}} -> memref<64x16xi4, #mem.layout<{axis = 1 : i64, block = 8 : i64, order = [1, 0], run = 32 : i64}>>
// CHECK: "mem.pack"{{.*}} -> memref<2x16xf32, #mem.layout<{axis = 1 : i64, block = 8 : i64, order = [1, 0]}>>
// CHECK: "mem.pack"{{.*}} -> memref<16x4xf32>
module attributes {texelc.target = "mali-g610"} {
  func.func @main(%x: tensor<1x64xf32>) -> tensor<1x4xf32> {
    %codes = "nn.weight"() {key = "q", bound = 9.0} : () -> tensor<64x16xi4>
    %scales = "nn.weight"() {key = "s", bound = 1.0} : () -> tensor<2x16xf32>
    %floats = "nn.weight"() {key = "f", bound = 1.0} : () -> tensor<16x4xf32>
    %w = "nn.dequantize"(%codes, %scales) {blocks = [32, 1], signed = 0, zero = 8, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<64x16xi4>, tensor<2x16xf32>) -> tensor<64x16xf32>
    %t = "nn.matmul"(%x, %w) : (tensor<1x64xf32>, tensor<64x16xf32>) -> tensor<1x16xf32>
    %y = "nn.matmul"(%t, %floats) : (tensor<1x16xf32>, tensor<16x4xf32>) -> tensor<1x4xf32>
    return %y : tensor<1x4xf32>
  }
}
