// RUN: %opt --fold-dequantize | FileCheck %s

func.func @main() -> (tensor<2x4x64xf32>, tensor<32x16xf32>) {
  %codes = "nn.weight"() {key = "q", bound = 9.0} : () -> tensor<8x64xi8>
  %scales = "nn.weight"() {key = "s", bound = 1.0} : () -> tensor<8x2xf32>
  %w = "nn.dequantize"(%codes, %scales) {blocks = [1, 32], signed = 1, zero = 0, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<8x64xi8>, tensor<8x2xf32>) -> tensor<8x64xf32>
  // CHECK: "nn.dequantize"{{.*}}blocks = [1, 1, 32]{{.*}}(tensor<2x4x64xi8>, tensor<2x4x2xf32>)
  %a = "nn.reshape"(%w) : (tensor<8x64xf32>) -> tensor<2x4x64xf32>
  // CHECK: "nn.reshape"{{.*}} -> tensor<32x16xf32>
  // expected-remark @below {{the new axes cut across the blocks of its scales}}
  %b = "nn.reshape"(%w) : (tensor<8x64xf32>) -> tensor<32x16xf32>
  return %a, %b : tensor<2x4x64xf32>, tensor<32x16xf32>
}
