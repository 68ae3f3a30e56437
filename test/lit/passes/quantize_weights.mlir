// RUN: %opt --quantize-weights | FileCheck %s

module attributes {texelc.options = {quantize = "int4"}} {
  func.func @main(%x: tensor<1x64xf32>) -> tensor<1x8xf32> {
    %large = "nn.weight"() {key = "a", bound = 1.0} : () -> tensor<64x128xf32>
    %small = "nn.weight"() {key = "b", bound = 1.0} : () -> tensor<128x8xf32>
    // CHECK: %[[W:.*]] = "nn.dequantize"{{.*}}blocks = [32, 1]{{.*}}zero = 8{{.*}}(tensor<64x128xi4>, tensor<2x128xf32>)
    // CHECK: "nn.matmul"(%arg0, %[[W]])
    %t = "nn.matmul"(%x, %large) : (tensor<1x64xf32>, tensor<64x128xf32>) -> tensor<1x128xf32>
    // CHECK-NOT: nn.dequantize
    // expected-remark @below {{its weight is not quantised: it has fewer than 4096 elements}}
    %y = "nn.matmul"(%t, %small) : (tensor<1x128xf32>, tensor<128x8xf32>) -> tensor<1x8xf32>
    // CHECK: return
    return %y : tensor<1x8xf32>
  }
}

// -----

// The output layer takes 8 bits, and so does one product before attention. The budget has no room for the other.
module attributes {texelc.options = {quantize = "int4"}} {
  func.func @main(%x: tensor<4x64xf32>) -> tensor<4x64xf32> {
    %a = "nn.weight"() {key = "a", bound = 1.0} : () -> tensor<64x64xf32>
    %c = "nn.weight"() {key = "c", bound = 1.0} : () -> tensor<64x320xf32>
    %d = "nn.weight"() {key = "d", bound = 1.0} : () -> tensor<320x64xf32>
    %e = "nn.weight"() {key = "e", bound = 1.0} : () -> tensor<64x128xf32>
    %f = "nn.weight"() {key = "f", bound = 1.0} : () -> tensor<128x64xf32>
    // CHECK: "nn.dequantize"{{.*}}(tensor<64x64xi8>
    // expected-remark @below {{its weight takes 8 bits: it feeds attention}}
    %q = "nn.matmul"(%x, %a) : (tensor<4x64xf32>, tensor<64x64xf32>) -> tensor<4x64xf32>
    // CHECK: "nn.dequantize"{{.*}}(tensor<64x320xi4>
    %wide = "nn.matmul"(%x, %c) : (tensor<4x64xf32>, tensor<64x320xf32>) -> tensor<4x320xf32>
    // CHECK: "nn.dequantize"{{.*}}(tensor<320x64xi4>
    %k = "nn.matmul"(%wide, %d) : (tensor<4x320xf32>, tensor<320x64xf32>) -> tensor<4x64xf32>
    %t = "nn.attention"(%q, %k, %k) {scale = 1.0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<4x64xf32>, tensor<4x64xf32>, tensor<4x64xf32>) -> tensor<4x64xf32>
    // CHECK: "nn.dequantize"{{.*}}(tensor<64x128xi4>
    %u = "nn.matmul"(%t, %e) : (tensor<4x64xf32>, tensor<64x128xf32>) -> tensor<4x128xf32>
    // CHECK: "nn.dequantize"{{.*}}(tensor<128x64xi8>
    // expected-remark @below {{its weight takes 8 bits: it gives an output}}
    %y = "nn.matmul"(%u, %f) : (tensor<4x128xf32>, tensor<128x64xf32>) -> tensor<4x64xf32>
    return %y : tensor<4x64xf32>
  }
}
